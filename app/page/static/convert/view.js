// The first view: takes a model's file, and follows its conversion.
//
// An attempt is one file's way to a model. It has the `file`, its `filename` and `title`, a snapshot of its `options`,
// and in time a `job` or an `error`. All but the file is kept through a reload.

import { Problem } from "../api.js";
import { fill, html, icon } from "../dom.js";
import { fieldOf } from "../files.js";
import { bytes } from "../format.js";
import { entriesOf, linkTo, refreshCatalogue, titleOf } from "../library/catalogue.js";
import { clearNotice, notify } from "../widgets/notice.js";
import { problemCard } from "../widgets/problem.js";
import { failureCard } from "./failure.js";
import { cancelJob, followJob, startJob } from "./job.js";
import { nameFrom, OptionsForm } from "./options.js";
import { progressCard } from "./progress.js";

const SLOT = "graphferry.attempt";
/** With less than this unsent, the service may have the whole upload. Cancel then waits for the job, and ends that. */
const NEARLY_SENT_BYTES = 8 * 2 ** 20;
const ONE_MODEL =
  "Choose one model at a time, with any examples, tokenizer.json, preprocessor_config.json or labels.txt. " +
  "Put ONNX and its external data in one zip.";
const INTERRUPTED = {
  code: "interrupted",
  detail: "The page was reloaded during the upload. Unless the model appears in the list, send it again.",
};

export function convertView() {
  let [attempt, isBusy] = [JSON.parse(sessionStorage.getItem(SLOT)), false];
  const [outcome, options] = [html("div.outcome.stack", { tabindex: -1 }), new OptionsForm()];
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
    options.element,
  );

  function pick() {
    take([...picker.files]);
    picker.value = "";
  }

  function remember(fields) {
    const { title, filename, options, job, error } = Object.assign(attempt, fields);
    sessionStorage.setItem(SLOT, JSON.stringify({ title, filename, options, job, error }));
  }

  function take(files) {
    if (!files.length) return;
    if (isBusy) return notify(`${files[0].name} was not taken, since ${attempt.filename} is still being converted.`);
    const { model: models = [], ...others } = Object.groupBy(files, fieldOf);
    // The service says what a lone file of arrays is, and where it belongs.
    if (!attempt && files.length === 1 && others.example) return start(files[0], {});
    if (models.length > 1) return notify(ONE_MODEL, { stays: true });
    if (models.length) return start(models[0], others);
    // Examples take the place of a signature that has failed.
    options.set(attempt && others.example ? { ...others, signature: "" } : others);
    if (!attempt?.error) return; // they wait for the next file, since a cancelled one is not wanted
    if (attempt.file) convert();
    else attempt.isAwaited = true;
  }

  function start(file, others) {
    const isResumed = attempt?.isAwaited && file.name === attempt.filename;
    const dropped = isResumed ? [] : options.release();
    const note = dropped.length > 0 && `Left out, since they were for ${attempt.filename}: ${dropped.join("; ")}.`;
    attempt = {
      ...(isResumed && attempt),
      file,
      filename: file.name,
      title: `${file.name} · ${bytes(file.size)}`,
      note,
    };
    options.set(others);
    convert();
  }

  /** A reload takes the file from the page, so the user has to choose it again. */
  function retry(changes) {
    options.set(changes);
    if (attempt.file) return convert();
    options.belongTo(attempt.filename);
    attempt.isAwaited = true;
    picker.click();
  }

  function convert() {
    const [body, name] = [options.body(), nameFrom(attempt.filename)];
    body.set("model", attempt.file);
    if (name && !body.has("name")) {
      body.set("name", name);
      body.set("unique_name", "true");
    }
    options.belongTo(attempt.filename);
    remember({ options: options.snapshot(), job: null, error: null, isAwaited: false });
    watch(body);
  }

  /** Without a `body`, it follows the attempt's job. */
  async function watch(body) {
    let [unsent, isCancelled] = [Infinity, false];
    const upload = new AbortController();
    const progress = progressCard(attempt.title, cancel);

    function cancel() {
      isCancelled = true;
      if (attempt.job) cancelJob(attempt.job).catch((error) => outcome.append(problemCard(error)));
      else if (unsent > NEARLY_SENT_BYTES) upload.abort();
    }

    function onUpload(share) {
      unsent = attempt.file.size * (1 - share);
      progress.show("upload", share);
    }

    clearNotice();
    show(true, progress.element);
    try {
      if (body) {
        await refreshCatalogue({ mayAsk: true }); // asks for a key before a long upload
        onUpload(0);
        remember({ job: await startJob(body, upload.signal, onUpload) });
        if (isCancelled) cancel();
      }
      const job = await followJob(attempt.job, progress.show);
      if (job.model) await succeed(job, isCancelled);
      else showCancelled();
    } catch (error) {
      if (upload.signal.aborted) return showCancelled();
      fail({ ...error, detail: error.message });
    }
  }

  function show(busy, ...parts) {
    isBusy = zone.hidden = options.element.inert = busy;
    zone.classList.toggle("slim", Boolean(attempt?.error));
    fill(outcome, attempt?.note && html("p.notice", {}, attempt.note), parts).focus({ preventScroll: true });
  }

  function showCancelled() {
    sessionStorage.removeItem(SLOT);
    show(false, html("p.notice", { role: "status" }, "The conversion was cancelled."));
  }

  function showFailure() {
    const card = failureCard(new Problem(attempt.error), attempt, retry, forget);
    show(false, html("div", {}, html("h2.filename", {}, attempt.title), card));
  }

  function fail(error) {
    remember({ error });
    showFailure();
    if (!location.hash.startsWith("#/models/")) return;
    notify([`${attempt.filename} was not converted. `, html("a", { href: "#/" }, "See why")], { stays: true });
  }

  function forget() {
    sessionStorage.removeItem(SLOT);
    attempt = null;
    options.release();
    show(false);
  }

  async function succeed({ model, name }, wasCancelled) {
    await refreshCatalogue();
    const entry = entriesOf(model).find((each) => each.name === name) ?? { name: model, reference: model };
    const { filename, note } = attempt;
    const address = linkTo(entry.reference);
    const late = wasCancelled && "It was too late to cancel. ";
    const stored = [late, `${filename} is stored as `, html("a", { href: address }, titleOf(entry)), ". ", note];
    notify(stored, { stays: wasCancelled || Boolean(note) || !element.isConnected });
    forget();
    if (element.isConnected) location.hash = address;
  }

  if (attempt) {
    options.set(attempt.options.texts);
    options.belongTo(attempt.filename);
    if (attempt.error) showFailure();
    else if (attempt.job) watch();
    else fail(INTERRUPTED);
  }
  return { element, take };
}
