// Checks sign.js against a file of test vectors: vectors.json, or the one that is named.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { signed, statement } from "./sign.js";

const { key_id, key_base64, vectors } = JSON.parse(readFileSync(process.argv[2] ?? new URL("vectors.json", import.meta.url)));
for (const { subject, headers, body, ...expected } of vectors) {
  assert.equal(statement(subject, headers, body, key_id), expected.statement);
  const all = signed(subject, headers, body, key_id, Buffer.from(key_base64, "base64"));
  assert.equal(all["Nats-Sinks-Authenticity-Signature"], expected.signature);
}
console.log(`${vectors.length} vectors pass.`);
