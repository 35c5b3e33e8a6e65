// Calls the gateway's routes. Paths are relative, so the console also works below a proxy's prefix.

import {recall} from "./session.js";

const READ_SECONDS = 5, ACTION_SECONDS = 30, FILE_SECONDS = 3600;

/** A call that has failed. Its status is 0 if no reply came. */
export class Failure extends Error {
  constructor(status, {message, code}) {
    super(message);
    Object.assign(this, {status, code});
  }
}

export function withQuery(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  const given = new URLSearchParams(pairs.filter(([, value]) => value != null && value !== "" && value !== false));
  return given.size ? `${path}?${given}` : path;
}

async function call(method, path, {query, body, headers, seconds = ACTION_SECONDS, key = recall("key"), as = "json"}) {
  const isJson = body && !(body instanceof FormData);
  headers = {...headers, ...(key && {authorization: `Bearer ${key}`}), ...(isJson && {"content-type": "application/json"})};
  const options = {method, headers, body: isJson ? JSON.stringify(body) : body, cache: "no-store"};
  let reply;
  try {
    reply = await fetch(withQuery(path, query), {...options, signal: AbortSignal.timeout(seconds * 1000)});
    if (reply.ok) return await reply[as]();
  } catch {
    const doubt = method === "GET" ? "" : " It may still have done this, so look before you try again.";
    throw new Failure(0, {message: `The gateway does not answer.${doubt}`});
  }
  const said = await reply.json().catch(() => null);
  throw new Failure(reply.status, said?.error ?? {message: `The gateway has answered with HTTP ${reply.status}.`});
}

export const read = (path, query, key) => call("GET", path, {query, key, seconds: READ_SECONDS});
export const send = (method, path, options = {}) => call(method, path, options);
export const sendSlow = (path, body, headers) => call("POST", path, {body, headers, seconds: FILE_SECONDS});
export const fetchFile = (path, query) => call("GET", path, {query, seconds: FILE_SECONDS, as: "blob"});

export function upload(content, name) {
  const form = new FormData();
  form.append("purpose", "batch");
  form.append("file", content, name);
  return sendSlow("v1/files", form);
}

/** Save a reply as a file. A plain link could not carry the key. */
export async function download(path, query, name) {
  const link = Object.assign(document.createElement("a"), {download: name});
  link.href = URL.createObjectURL(await fetchFile(path, query));
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
