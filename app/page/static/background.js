// Work that could freeze the tab runs in a web worker.

/** A worker with one task at a time. A new task ends the last one, whose promise then never settles. */
export class Background {
  #address;
  #worker = null;
  #isBusy = false;

  constructor(address) {
    this.#address = address;
  }

  run(task) {
    if (this.#isBusy) this.stop();
    this.#worker ??= new Worker(this.#address, { type: "module" });
    this.#isBusy = true;
    return new Promise((resolve, reject) => {
      this.#worker.onmessage = ({ data }) => {
        this.#isBusy = false;
        if (data.error) reject(new Error(data.error));
        else resolve(data.result);
      };
      this.#worker.onerror = () => reject(new Error("A part of the page could not be loaded. Reload it."));
      this.#worker.postMessage(task);
    });
  }

  stop() {
    this.#worker?.terminate();
    this.#worker = null;
  }
}

/** The worker's side. */
export function serve(perform) {
  self.onmessage = async ({ data }) => {
    try {
      self.postMessage({ result: await perform(data) });
    } catch (error) {
      self.postMessage({ error: String(error) });
    }
  };
}
