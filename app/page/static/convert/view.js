// The first view: takes a model's file, and follows its conversion.

import { holdsArrays } from "../arrays.js";
import { announce, fill, html, icon } from "../dom.js";
import { bytes } from "../format.js";
import { freeName, isNameless, linkTo, refreshLibrary } from "../library.js";
import { problemCard } from "../problem.js";
import { failureCard } from "./failure.js";
import { cancelJob, followJob, startJob, unfinishedJob } from "./job.js";
import { filledIn, nameFrom, optionsForm } from "./options.js";
import { progressCard } from "./progress.js";

function bodyOf(form, { file, changes }) {
  const body = filledIn(form);
  for (const [field, values] of Object.entries(changes)) {
    body.delete(field);
    for (const value of [values].flat()) body.append(field, value);
  }
  body.set("model", file);
  return body;
}

export function convertView() {
  let [attempt, isBusy] = [null, false];
  const outcome = html("div.outcome", { tabindex: -1 });
  const form = optionsForm();
  // An option that the user sets later overrides the value that a retry button chose.
  form.addEventListener("input", ({ target }) => delete attempt?.changes[target.name]);
  const options = html(
    "details.card",
    {},
    html("summary", {}, "Options", html("small", {}, "name, examples, signature, runtime, precision, opset")),
    form,
  );
  const picker = html("input.unseen", { type: "file", multiple: true, "aria-label": "Model file", onchange: pick });
  const zone = html(
    "label.dropzone",
    {},
    picker,
    icon("upload"),
    html("strong", {}, "Drop a model here, or ", html("span.link", {}, "choose a file")),
    html("small", {}, "TorchScript, .pt2 or ONNX, or a zip or .mar around one"),
  );
  const element = html(
    "div.converter.stack",
    {},
    html(
      "header",
      {},
      html("h1", { tabindex: -1 }, "Convert a model"),
      html("p.lead", {}, "It becomes ONNX, is checked against the original, and is served at once."),
    ),
    zone,
    outcome,
    options,
  );

  function pick() {
    take([...picker.files]);
    picker.value = "";
  }

  /** Files of arrays that come with a model, or after its failure, are its examples. */
  function take(files) {
    if (isBusy || !files.length) return;
    if (attempt && files.every(holdsArrays)) return convert({ example: files });
    const models = files.length > 1 ? files.filter((file) => !holdsArrays(file)) : files;
    if (models.length !== 1) {
      const message = "Choose one model at a time, with any examples. Put ONNX and its external data in one zip.";
      return fill(outcome, problemCard({ message }));
    }
    const example = files.filter((file) => file !== models[0]);
    attempt = { file: models[0], changes: example.length ? { example } : {} };
    convert({});
  }

  function convert(changes) {
    Object.assign(attempt.changes, changes);
    const { file } = attempt;
    watch(`${file.name} · ${bytes(file.size)}`, async (send) => {
      await refreshLibrary(); // tells which names are free, and asks for a key before a long upload
      const [body, name] = [bodyOf(form, attempt), nameFrom(file.name)];
      if (body.has("name") || !name) return send(body);
      // The name may already belong to this same model, which only the service can tell. The second upload is cached.
      if (freeName(name) !== name) {
        const model = await send(body);
        await refreshLibrary();
        if (!isNameless(model)) return model;
      }
      body.set("name", freeName(name));
      return send(body);
    });
  }

  /** `work(send, follow)` resolves as they do: to a model's id or to null. They take a request's body or a job's id. */
  async function watch(title, work) {
    let job = null;
    const upload = new AbortController();
    const cancel = () => (job ? cancelJob(job).catch((error) => outcome.append(problemCard(error))) : upload.abort());
    const progress = progressCard(title, cancel);
    const follow = (id) => followJob((job = id), progress.show).finally(() => (job = null));
    const send = async (body) => follow(await startJob(body, upload.signal, (share) => progress.show("upload", share)));
    show(true, progress.element);
    try {
      finish(await work(send, follow));
    } catch (error) {
      if (upload.signal.aborted) return finish(null);
      show(false, html("h2.filename", {}, title), attempt ? failureCard(error, attempt, convert) : problemCard(error));
    }
  }

  function show(busy, ...parts) {
    isBusy = zone.hidden = options.inert = busy;
    zone.classList.toggle("slim", parts.length > 1);
    fill(outcome, parts).focus({ preventScroll: true });
  }

  function finish(model) {
    if (!model) return show(false, html("p.notice", { role: "status" }, "The conversion was cancelled."));
    show(false);
    form.reset();
    attempt = null;
    announce("The model is converted.");
    refreshLibrary();
    if (element.isConnected) location.hash = linkTo(model);
  }

  const unfinished = unfinishedJob();
  if (unfinished) watch(unfinished.filename, (_, follow) => follow(unfinished.id));
  return { element, take };
}
