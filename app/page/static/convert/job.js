// The requests of one conversion: the upload, and the job that follows it.

import { Problem, request, requestJson } from "../api.js";

const POLL_MS = 200;
const MAX_MISSED_POLLS = 100;

/** Resolves to the job's id. */
export async function startJob(body, signal, onUpload) {
  const headers = { Prefer: "respond-async" };
  return (await requestJson("convert", { method: "POST", body, headers, signal, onUpload })).id;
}

export const cancelJob = (id) => request(`jobs/${id}`, { method: "DELETE" });

/** Resolves to the job once it has succeeded or been cancelled. A short restart of the service is waited out. */
export async function followJob(id, onStage) {
  for (let missed = 0; ; await new Promise((resolve) => setTimeout(resolve, POLL_MS))) {
    const job = await requestJson(`jobs/${id}`).catch((error) => {
      if (error.code !== "unreachable" || ++missed > MAX_MISSED_POLLS) throw error;
    });
    if (!job) continue;
    missed = 0;
    if (job.status === "failed") throw new Problem(job.error);
    if (job.status !== "queued" && job.status !== "running") return job;
    onStage(job.stage ?? job.status);
  }
}
