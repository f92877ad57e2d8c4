// program MODEL BATCH CALLS FILE...: calls a model with one file for each pointer, and writes the files back.
// It prints what infer() gave, how many allocations the calls made, and the seconds for one call.
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <utility>

#include "models.hpp"

static long allocations = 0;

__attribute__((noinline)) void* operator new(std::size_t size) {
    ++allocations;
    return std::malloc(size);
}
__attribute__((noinline)) void operator delete(void* memory) noexcept { std::free(memory); }
__attribute__((noinline)) void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }

struct File {
    File(const char* path) : file(std::fopen(path, "r+b")) {
        std::fseek(file, 0, SEEK_END);
        size = static_cast<std::size_t>(std::ftell(file));
        std::rewind(file);
        data = std::malloc(size);
        if (std::fread(data, 1, size, file) != size) std::abort();
    }
    ~File() {
        std::rewind(file);
        std::fwrite(data, 1, size, file);
        std::fclose(file);
        std::free(data);
    }
    std::FILE* file;
    std::size_t size;
    void* data;
};

static void measure(bool (*call)(void*, std::size_t, File*), void* model, char** arguments, File* files) {
    const long batch = std::atol(arguments[2]), calls = std::atol(arguments[3]), before = allocations;
    bool (*volatile opaque)(void*, std::size_t, File*) = call;  // so that no call is optimised away
    bool ok = true;
    const std::clock_t start = std::clock();
    for (long turn = 0; turn < calls; ++turn) ok &= opaque(model, static_cast<std::size_t>(batch), files);
    const double seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
    std::printf("%d %ld %g\n", ok, allocations - before, seconds / static_cast<double>(calls));
}

template <class Model, class... Pointers, std::size_t... At>
void run(bool (Model::*)(std::size_t, Pointers...), std::index_sequence<At...>, char** arguments) {
    File files[] = {arguments[4 + At]...};
    Model model;
    const auto call = [](void* self, std::size_t batch, File* given) {
        return static_cast<Model*>(self)->infer(batch, static_cast<Pointers>(given[At].data)...);
    };
    measure(call, &model, arguments, files);
}

template <class Model, class... Pointers>
void run(bool (Model::*infer)(std::size_t, Pointers...) noexcept, char** arguments) {
    run<Model, Pointers...>(infer, std::index_sequence_for<Pointers...>{}, arguments);
}

template <class... Models>
void run_one_of(char** arguments) {
    long remaining = std::atol(arguments[1]);
    ((remaining-- == 0 ? run(&Models::infer, arguments) : void()), ...);
}

int main(int, char** arguments) { run_one_of<MODELS>(arguments); }
