// Builds the form that the server describes, and sends what is entered in it.

import { element, prose, shown } from "./answers.js";

const HINTS = { numbers: "Oldest first, as in: 3 1.5 null 4", json: "JSON" };

const byId = (id) => document.getElementById(id);

async function call(path, body) {
  const token = byId("token").value.trim();
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const reply = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { ...headers, "Content-Type": "application/json" },
    body: body && JSON.stringify(body),
  });
  if (reply.status === 401) byId("login").hidden = false;
  const content = await reply.json().catch(() => ({}));
  if (reply.ok) return content;
  const reason = reply.status === 401 ? "That is not the server's token." : content.detail;
  throw new Error(reason ?? `The server answered ${reply.status}.`);
}

function tell(message) {
  Object.assign(byId("error"), { textContent: message, hidden: !message });
}

function onSubmit(form, action) {
  const button = form.querySelector("button");
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (button.disabled) return;
    button.disabled = true;
    try {
      await action();
      tell("");
    } catch (error) {
      byId("result").hidden = true;
      tell(error.message);
    } finally {
      button.disabled = false;
    }
  });
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
}

async function ask(path, body, show) {
  const start = performance.now();
  const reply = await call(path, body);
  byId("time").textContent = Math.ceil(performance.now() - start);
  byId("json").textContent = JSON.stringify(reply, null, 2);
  byId("answer").replaceChildren(...show(reply));
  byId("result").hidden = false;
}

// ---- Each kind of field, and how its value is read

function inBase64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

function parsed(text, name) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`${name}: ${error.message}`);
  }
}

// What is not a number is sent as it is, for the server to name.
function asNumber(word) {
  if (word === "null") return null;
  return Number.isFinite(Number(word)) ? Number(word) : word;
}

const READERS = {
  text: (input) => input.value,
  word: (input) => input.value.trim() || undefined,
  numbers: (input) => input.value.split(/,\s|[\s;]/).filter(Boolean).map(asNumber),
  json: (input, name) => parsed(input.value, name),
  image: (input) => inBase64(input.files[0]),
};

function imagePicker() {
  const input = element("input", { type: "file", accept: "image/*", required: true });
  const preview = element("img", { className: "preview", alt: "", hidden: true });
  input.addEventListener("change", () => {
    URL.revokeObjectURL(preview.src);
    preview.hidden = !input.files.length;
    if (preview.hidden) return;
    preview.src = URL.createObjectURL(input.files[0]);
    input.form.requestSubmit();
  });
  return [input, preview];
}

function control({ name, kind, example }) {
  const value = example === null ? "" : kind === "json" ? JSON.stringify(example) : example;
  const properties = { value, className: kind, placeholder: HINTS[kind] ?? "", dir: "auto" };
  const [input, ...rest] =
    kind === "image"
      ? imagePicker()
      : [kind === "word" ? element("input", properties) : element("textarea", { ...properties, rows: 3 })];
  return { name, label: element("label", {}, name, input, ...rest), read: () => READERS[kind](input, name) };
}

function numbersIn(form) {
  const filled = [...form.querySelectorAll("input[type=number]")].filter((x) => x.value);
  return Object.fromEntries(filled.map((x) => [x.name, x.valueAsNumber]));
}

// ---- The forms

let model, controls;

async function start() {
  model = await call("model");
  controls = model.form.map(control);
  document.title = `Sampan: ${model.task}`;
  byId("task").textContent = model.task;
  byId("controls").replaceChildren(...controls.map((x) => x.label));
  const options = Object.entries(model.options).map(([name, value]) =>
    element("label", {}, name, element("input", { type: "number", step: "any", name, value })),
  );
  byId("options").replaceChildren(...options, byId("options").querySelector("button"));
  byId("login").hidden = true;
  byId("predict").hidden = false;
  byId("generate").hidden = !model.generates;
}

onSubmit(byId("login"), start);

onSubmit(byId("predict"), async () => {
  const values = await Promise.all(controls.map((x) => x.read()));
  const object = Object.fromEntries(controls.map((x, n) => [x.name, values[n]]));
  const input = { value: values[0], list: values, object }[model.packing];
  const body = { inputs: [input], ...numbersIn(byId("predict")) };
  await ask("predict", body, (reply) => shown(reply.outputs[0]));
});

onSubmit(byId("generate"), async () => {
  const form = byId("generate");
  const body = { prompt: form.elements.prompt.value, ...numbersIn(form) };
  await ask("generate", body, (reply) => [prose(reply.text)]);
});

start().catch((error) => tell(byId("login").hidden ? error.message : ""));
