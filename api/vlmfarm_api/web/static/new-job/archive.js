// What can be known of an archive before it is uploaded.

import { bytes } from "../format.js";

const END_SIGNATURE = 0x06054b50;
const END_BYTES = 22;
const ENTRY_BYTES = 46;

/** `limits` are those that the API's schema gives for an upload. */
export async function whyUnusable(file, limits) {
  if (await hasChanged(file)) return `${file.name} has changed since you chose it. Choose it again.`;
  if (file.size > limits["x-max-bytes"])
    return `${file.name} is ${bytes(file.size)}, and the most is ${bytes(limits["x-max-bytes"])}.`;
  const names = await zipNames(file).catch(() => null); // The farm says what is wrong with a damaged one.
  const isSample = (name) => limits["x-sample-suffixes"].some((suffix) => name.toLowerCase().endsWith(suffix));
  return names && !names.some(isSample) ? `${file.name} has no pictures and no table of samples.` : null;
}

/** A browser refuses to read a file that was saved again after it was chosen. */
export function hasChanged(file) {
  return file
    .slice(0, 1)
    .arrayBuffer()
    .then(
      () => false,
      () => true,
    );
}

/** From the directory at the end of a zip file. Null for any other archive, which only the farm can read. */
async function zipNames(file) {
  const end = new DataView(await file.slice(-END_BYTES).arrayBuffer());
  if (end.getUint32(0, true) !== END_SIGNATURE) return null;
  const [size, start] = [end.getUint32(12, true), end.getUint32(16, true)];
  if (start + size + END_BYTES !== file.size) return null;
  const directory = new DataView(await file.slice(start, start + size).arrayBuffer());
  const [names, decoder] = [[], new TextDecoder()];
  for (let at = 0; at < size;) {
    const [name, extra, comment] = [28, 30, 32].map((offset) => directory.getUint16(at + offset, true));
    names.push(decoder.decode(new Uint8Array(directory.buffer, at + ENTRY_BYTES, name)));
    at += ENTRY_BYTES + name + extra + comment;
  }
  return names;
}
