// Signs a message for nats-custody. docs/admission.md states the bytes.
import { createHash, createHmac } from "node:crypto";

/** A number from a header's text, as the statement writes it. */
function numberText(token) {
  if (/^-?\d+$/.test(token)) return BigInt(token).toString();
  const value = Number(token);
  const size = Math.abs(value);
  if (size === 0) return Object.is(value, -0) ? "-0.0" : "0.0";
  if (size < 1e-4 || size >= 1e16) return value.toExponential().replace(/e([+-])(\d)$/, (_, sign, digit) => `e${sign}0${digit}`);
  return Number.isInteger(value) ? value.toFixed(1) : String(value);
}

/** A value alone does not say how its number was written: 1 and 1.0 are signed differently. */
function parseKeepingNumbers(text) {
  return JSON.parse(text, (_, value, { source }) => (typeof value === "number" ? JSON.rawJSON(numberText(source)) : value));
}

function write(value) {
  if (Array.isArray(value)) return `[${value.map(write).join(",")}]`;
  if (value === null || typeof value !== "object" || JSON.isRawJSON(value)) return JSON.stringify(value);
  // The order of UTF-8 bytes is that of code points. JavaScript's own is not.
  const keys = Object.keys(value).sort((one, other) => Buffer.compare(Buffer.from(one), Buffer.from(other)));
  return `{${keys.map((key) => `${write(key)}:${write(value[key])}`).join(",")}}`;
}

/** The statement, for a rule that signs all seven fields, and a daemon that fills in no defaults. */
export function statement(subject, headers, body, keyId) {
  const header = (name) => headers[name]?.trim() || null;
  const labels = (header("Nats-Sinks-Labels") ?? "").split(";").map((label) => label.trim());
  const fields = JSON.stringify({
    subject,
    message_id: header("Nats-Msg-Id"),
    priority: header("Nats-Sinks-Priority"),
    classification: header("Nats-Sinks-Classification"),
    labels: [...new Set(labels.filter(Boolean))],
  });
  const rest = JSON.stringify({
    schema: "nats_sinks.message_authenticity.v1",
    version: 1,
    algorithm: "hmac-sha256",
    key_id: keyId,
    payload_sha256: createHash("sha256").update(body).digest("hex"),
  });
  // These two are JSON already.
  const mission = `"mission_metadata":${header("Nats-Sinks-Mission-Metadata")}`;
  const security = `"security_labels":${header("Nats-Sinks-Security-Labels")}`;
  return write(parseKeepingNumbers(`{"metadata":{${mission},${security},${fields.slice(1)},${rest.slice(1)}`));
}

/** The headers, with the three that carry the signature. */
export function signed(subject, headers, body, keyId, key) {
  const signature = createHmac("sha256", key).update(statement(subject, headers, body, keyId));
  return {
    ...headers,
    "Nats-Sinks-Authenticity-Algorithm": "hmac-sha256",
    "Nats-Sinks-Authenticity-Key-Id": keyId,
    "Nats-Sinks-Authenticity-Signature": signature.digest("base64"),
  };
}
