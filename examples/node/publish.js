// Publishes one signed, synthetic reading: KEY_B64=... node publish.js nats://127.0.0.1:4222
import { connect, headers } from "@nats-io/transport-node";
import { signed } from "./sign.js";

const subject = "mission.synthetic.buoy";
const body = JSON.stringify({ synthetic: true, celsius: 4.5 });
const own = {
  "Nats-Msg-Id": "reading-1",
  "Nats-Sinks-Classification": "PUBLIC",
  "Nats-Sinks-Mission-Metadata": JSON.stringify({ site: "Tromsø", drift: 1e-7, depth: 12 }),
};

const all = headers();
const key = Buffer.from(process.env.KEY_B64, "base64");
for (const [name, value] of Object.entries(signed(subject, own, body, "buoy-1", key))) all.set(name, value);

const connection = await connect({ servers: process.argv[2] });
const answer = (await connection.request(subject, body, { headers: all, timeout: 10_000 })).json();
await connection.close();
if (answer.error) throw new Error(answer.error.description);
console.log(`The stream ${answer.stream} has it as #${answer.seq}.`);
