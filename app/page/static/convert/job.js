// One conversion: the upload, and the job that follows it. The job outlives a reload of the page.

import { Problem, request, requestJson } from "../api.js";

const SLOT = "graphferry.job";
const POLL_MS = 200;
const MAX_MISSED_POLLS = 100;

/** The `{id, filename}` of a job that this tab had not seen to its end. */
export const unfinishedJob = () => JSON.parse(sessionStorage.getItem(SLOT));

/** Resolves to the job's id. */
export async function startJob(body, signal, onUpload) {
  const headers = { Prefer: "respond-async" };
  const { id } = await requestJson("convert", { method: "POST", body, headers, signal, onUpload });
  sessionStorage.setItem(SLOT, JSON.stringify({ id, filename: body.get("model").name }));
  return id;
}

export const cancelJob = (id) => request(`jobs/${id}`, { method: "DELETE" });

/** Resolves to the model's id, or to null if the job was cancelled. A short restart of the service is waited out. */
export async function followJob(id, onStage) {
  for (let missed = 0; ; await new Promise((resolve) => setTimeout(resolve, POLL_MS))) {
    const job = await requestJson(`jobs/${id}`).catch((error) => {
      if (error.code !== "unreachable") return { status: "failed", error };
      if (++missed > MAX_MISSED_POLLS) throw error;
    });
    if (!job) continue;
    missed = 0;
    if (job.status === "queued" || job.status === "running") {
      onStage(job.stage ?? job.status);
      continue;
    }
    sessionStorage.removeItem(SLOT);
    if (job.status === "failed") throw new Problem(job.error);
    return job.model;
  }
}
