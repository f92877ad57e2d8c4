// A header takes from here only the paragraphs that it needs, so each defines one name and follows what it uses.

using Index = std::ptrdiff_t;

inline constexpr float infinity = std::numeric_limits<float>::infinity();

inline constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

template <class To, class From>
inline To same_bits(From value) {
    To result;
    std::memcpy(&result, &value, sizeof result);
    return result;
}

// A mask, because compilers keep `?:` on floats as a branch, which stops a loop from vectorising.
template <class T>
inline T choose(bool condition, T yes, T no) {
    return condition ? yes : no;
}
template <>
inline float choose<float>(bool condition, float yes, float no) {
    const std::uint32_t mask = 0u - static_cast<std::uint32_t>(condition);
    return same_bits<float>((same_bits<std::uint32_t>(yes) & mask) | (same_bits<std::uint32_t>(no) & ~mask));
}

template <class T, class... Items>
inline T one_of(std::int64_t position, Items... items) {
    const T all[] = {static_cast<T>(items)...};
    return all[position];
}

inline bool both(bool a, bool b) { return a & b; }

inline bool either(bool a, bool b) { return a | b; }

template <class T>
inline bool less(T a, T b) { return a < b; }

template <class T>
inline bool equal(T a, T b) { return a == b; }

// NaN wins.
template <class T>
inline T maximum(T a, T b) { return choose(either(a > b, !equal(a, a)), a, b); }

// NaN wins.
template <class T>
inline T minimum(T a, T b) { return choose(either(a < b, !equal(a, a)), a, b); }

// A NaN in b is passed over.
template <class T>
inline T larger(T a, T b) { return choose(b > a, b, a); }

// A NaN in b is passed over.
template <class T>
inline T smaller(T a, T b) { return choose(b < a, b, a); }

template <class T>
inline T sign(T x) { return choose(less<T>(0, x), static_cast<T>(1), choose(less<T>(x, 0), static_cast<T>(-1), x)); }

// Integers wrap around.
template <class T>
inline T plus(T a, T b) { return static_cast<T>(static_cast<std::uint64_t>(a) + static_cast<std::uint64_t>(b)); }

template <class T>
inline T minus(T a, T b) { return static_cast<T>(static_cast<std::uint64_t>(a) - static_cast<std::uint64_t>(b)); }

template <class T>
inline T times(T a, T b) { return static_cast<T>(static_cast<std::uint64_t>(a) * static_cast<std::uint64_t>(b)); }

// It never traps. A divisor of zero is reported by a check of its own.
template <class T>
inline T quotient(T a, T b) { return equal(b, sign(b)) ? times(a, b) : static_cast<T>(a / b); }

template <class T>
inline T leftover(T a, T b) { return minus(a, times(quotient(a, b), b)); }

// With the sign of the divisor.
template <class T>
inline T modulo(T a, T b) {
    const T rest = leftover(a, b);
    return rest != 0 && less<T>(rest, 0) != less<T>(b, 0) ? plus(rest, b) : rest;
}

// C++ leaves NaN and numbers out of range undefined. This gives what x86 does.
template <class To, class From>
inline To to_integer(From x) {
    using Wide = std::conditional_t<(std::numeric_limits<To>::digits > 31), std::int64_t, std::int32_t>;
    constexpr Wide lowest = std::numeric_limits<Wide>::lowest();
    return static_cast<To>(std::fabs(x) < -static_cast<From>(lowest) ? static_cast<Wide>(x) : lowest);
}

// The coefficients start with the constant one.
template <class... Rest>
inline float polynomial([[maybe_unused]] float x, float first, Rest... rest) {
    if constexpr (sizeof...(rest) == 0) return first;
    else return first + x * polynomial(x, rest...);
}

// The standard library's functions are calls, which do not vectorise. Those here are right to a few last bits.
inline double exp(double x) { return std::exp(x); }
inline float exp(float x) {
    const float bounded = choose(x > -104.0f, choose(x < 89.0f, x, 89.0f), -104.0f);
    const std::int32_t twos = static_cast<std::int32_t>(bounded * 1.44269504f + 200.5f) - 200;
    const float rest = bounded - static_cast<float>(twos) * 0.693359375f + static_cast<float>(twos) * 2.12194440e-4f;
    const float near_one = polynomial(rest, 1.0f, 1.0f, 0.5f, 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720, 1.0f / 5040);
    const std::int32_t half = twos >> 1;  // in two steps, to reach the subnormals and infinity
    const float result = near_one * same_bits<float>((half + 127) << 23) * same_bits<float>((twos - half + 127) << 23);
    return choose(std::isnan(x), x, result);
}

// The logarithm of 1 + x, for x from -0.5 to 1.
inline float log_near_one(float x) {
    const float s = x / (2.0f + x);
    return s * polynomial(s * s, 2.0f, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9, 2.0f / 11, 2.0f / 13);
}

inline double log(double x) { return std::log(x); }
inline float log(float x) {
    const bool is_tiny = x < 1e-30f;
    const std::uint32_t bits = same_bits<std::uint32_t>(choose(is_tiny, x * 16777216.0f, x)) + 0x004afb0du;
    const float twos = static_cast<float>(static_cast<std::int32_t>(bits >> 23)) - choose(is_tiny, 151.0f, 127.0f);
    const float rest = same_bits<float>((bits & 0x007fffffu) + 0x3f3504f3u);  // from the root of 1/2 to that of 2
    const float result = choose(x < infinity, twos * 0.693147181f + log_near_one(rest - 1.0f), x);
    return choose(x > 0.0f, result, choose(x == 0.0f, -infinity, not_a_number));
}

inline double tanh(double x) { return std::tanh(x); }
inline float tanh(float x) {
    const float size = std::fabs(x);
    const float series = polynomial(x * x, 1.0f, -1.0f / 3, 2.0f / 15, -17.0f / 315, 62.0f / 2835, -1382.0f / 155925);
    return choose(size < 0.4f, x * series, std::copysign(1.0f - 2.0f / (exp(2.0f * size) + 1.0f), x));
}

// Taylor's series below 1, and above it formula 7.1.26 of Abramowitz and Stegun.
inline double erf(double x) { return std::erf(x); }
inline float erf(float x) {
    const float size = std::fabs(x), t = 1.0f / (1.0f + 0.3275911f * size);
    const float series = polynomial(x * x, 1.0f, -1.0f / 3, 1.0f / 10, -1.0f / 42, 1.0f / 216, -1.0f / 1320,
                                    1.0f / 9360, -1.0f / 75600, 1.0f / 685440, -1.0f / 6894720);
    const float tail = t * polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
    return choose(size < 1.0f, 1.12837917f * x * series, std::copysign(1.0f - tail * exp(-x * x), x));
}

template <class T>
inline T sigmoid(T x) { return 1 / (1 + exp(-x)); }

inline double softplus(double x) { return maximum(x, 0.0) + std::log1p(exp(-std::fabs(x))); }
inline float softplus(float x) { return maximum(x, 0.0f) + log_near_one(exp(-std::fabs(x))); }

// Combines item(0) to item(N - 1). Separate running results vectorise, and lose fewer digits.
template <Index N, class T, class Combine, class Item>
inline T fold(T start, Combine combine, Item item) {
    constexpr Index lanes = 8, whole = N < 2 * lanes ? 0 : N / lanes * lanes;
    T result = start;
    if constexpr (whole > 0) {
        T running[lanes];
        for (Index lane = 0; lane < lanes; ++lane) running[lane] = start;
        for (Index first = 0; first < whole; first += lanes)
            for (Index lane = 0; lane < lanes; ++lane) running[lane] = combine(running[lane], item(first + lane));
        for (Index lane = 0; lane < lanes; ++lane) result = combine(result, running[lane]);
    }
    for (Index i = whole; i < N; ++i) result = combine(result, item(i));
    return result;
}

// c[M][N] = a[M][K] b[K][N], where element (m, k) of a is a[row(m) + column(k)].
#if defined(__GNUC__)
#if defined(__AVX__)
inline constexpr Index lane_count = 8;
#else
inline constexpr Index lane_count = 4;
#endif
// A block of c, kept in registers. It reads and writes whole vectors, for which b and c have room at their ends.
template <Index Height, Index Width, Index K, Index N, class Row, class Column>
inline void multiply_block(const float* a, Index top, Row row, Column column, const float* b, float* c) {
    typedef float Lanes __attribute__((vector_size(lane_count * sizeof(float)), aligned(4), may_alias));
    constexpr Index vectors = (Width + lane_count - 1) / lane_count;
    Lanes sums[Height][vectors] = {};
    const float* rows[Height];
    for (Index m = 0; m < Height; ++m) rows[m] = a + row(top + m);
    for (Index k = 0; k < K; ++k) {
        const Lanes* weights = reinterpret_cast<const Lanes*>(b + k * N);
        const Index offset = column(k);
#pragma GCC unroll 8
        for (Index m = 0; m < Height; ++m) {
#pragma GCC unroll 8
            for (Index v = 0; v < vectors; ++v) sums[m][v] += rows[m][offset] * weights[v];
        }
    }
#pragma GCC unroll 8
    for (Index m = 0; m < Height; ++m) {
#pragma GCC unroll 8
        for (Index v = 0; v < vectors; ++v) reinterpret_cast<Lanes*>(c + (top + m) * N)[v] = sums[m][v];
    }
}
template <Index M, Index Width, Index K, Index N, class Row, class Column>
inline void multiply_strip(const float* a, Row row, Column column, const float* b, float* c) {
    constexpr Index height = Width > lane_count ? 6 : 8, whole = M / height * height;
    if constexpr (whole > 0)
        for (Index top = 0; top < whole; top += height) multiply_block<height, Width, K, N>(a, top, row, column, b, c);
    if constexpr (whole < M) multiply_block<M - whole, Width, K, N>(a, whole, row, column, b, c);
}
template <Index M, Index K, Index N, class Row, class Column>
inline void multiply(const float* a, Row row, Column column, const float* b, float* c) {
    constexpr Index width = lane_count * (M == 1 ? 8 : M == 2 ? 4 : 2), whole = N / width * width;
    // The last columns go first, because their vectors spill into the next row.
    if constexpr (whole < N) multiply_strip<M, N - whole, K, N>(a, row, column, b + whole, c + whole);
    if constexpr (whole > 0)
        for (Index n = 0; n < whole; n += width) multiply_strip<M, width, K, N>(a, row, column, b + n, c + n);
}
#else
template <Index M, Index K, Index N, class Row, class Column>
inline void multiply(const float* a, Row row, Column column, const float* b, float* c) {
    for (Index m = 0; m < M; ++m) {
        for (Index n = 0; n < N; ++n) c[m * N + n] = 0.0f;
        for (Index k = 0; k < K; ++k)
            for (Index n = 0; n < N; ++n) c[m * N + n] += a[row(m) + column(k)] * b[k * N + n];
    }
}
#endif

// So that a caller who ignores the failure cannot take the outputs for answers.
template <class T>
inline void spoil(T* output, Index count) {
    using Limits = std::numeric_limits<T>;
    for (Index i = 0; i < count; ++i) output[i] = Limits::has_quiet_NaN ? Limits::quiet_NaN() : Limits::lowest();
}
