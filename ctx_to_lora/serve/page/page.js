// Whatever a user or the model wrote reaches the page through textContent or value, never as markup.
const $ = (id) => document.getElementById(id);
const MAX_ANSWER_TOKENS = 128;
const MAX_NAME_CHARACTERS = 200;
const DEFAULT_NAME_CHARACTERS = 40;
const CONNECTION_ERROR = "The connection to the server failed. Check that it is still running.";
const CONTROL_IDS = ["document-list", "file", "add", "ask", "download", "delete"];

let documents = []; // the server's records, newest first
let selectedId = location.hash.slice(1); // it is in the URL, so that a reload keeps it
let operation = null; // the AbortController of the running operation

// An error whose message is written for the user. Any other comes from the browser's network stack.
class UserError extends Error {}

function setStatus(message, isError = false) {
  $("status").textContent = message;
  $("status").classList.toggle("error", isError);
}

function setOperation(controller) {
  operation = controller;
  for (const id of CONTROL_IDS) $(id).disabled = Boolean(controller);
  $("cancel").hidden = !controller;
}

// Runs one operation at a time. `action` may return a status message.
async function runOperation(action) {
  if (operation) return setStatus("Wait for the current request, or cancel it.", true);
  setOperation(new AbortController());
  setStatus("");
  try {
    setStatus((await action()) ?? "");
  } catch (error) {
    if (operation.signal.aborted) setStatus("Cancelled.");
    else setStatus(error instanceof UserError ? error.message : CONNECTION_ERROR, true);
  } finally {
    operation.abort(); // ends any request that outlived a failed one
    setOperation(null);
  }
}

async function sendRequest(method, path, body) {
  const isFile = body instanceof Blob;
  const headers = { "Content-Type": isFile ? "application/octet-stream" : "application/json" };
  const key = $("key").value.trim();
  if (/^[ -~]+$/.test(key)) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(`v1/${path}`, { method, headers, body: isFile ? body : JSON.stringify(body), signal: operation.signal });
  if (response.ok) return response;
  if (response.status === 401) {
    $("key-form").hidden = false;
    $("key").focus();
    throw new UserError(key ? "That API key is not the server's." : "Enter the server's API key.");
  }
  if (response.status === 404 && path !== "documents") {
    await loadDocuments();
    throw new UserError("That document is no longer on the server.");
  }
  const reply = await response.json().catch(() => null); // a proxy may reply with HTML
  throw new UserError(reply?.error?.message ?? `The server replied with status ${response.status}.`);
}

const getSelected = () => documents.find((record) => record.id === selectedId);
const getName = (record) => record.name || record.id;
const truncateText = (text, length) => [...text.slice(0, 2 * length)].slice(0, length).join("");

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

async function loadDocuments(idToSelect = selectedId) {
  documents = (await (await sendRequest("GET", "documents")).json()).data.reverse();
  $("no-documents").hidden = documents.length > 0;
  $("documents").replaceChildren(...documents.map((record) => createElement(
    "label",
    { title: getName(record) },
    createElement("input", { type: "radio", name: "document", value: record.id }),
    createElement("span", { dir: "auto" }, getName(record)),
    createElement("small", {}, `${record.characters.toLocaleString()} chars`),
  )));
  selectDocument(documents.some((record) => record.id === idToSelect) ? idToSelect : "");
}

function selectDocument(id) {
  if (id !== selectedId) clearAnswers();
  selectedId = id;
  history.replaceState(null, "", id ? `#${id}` : location.pathname);
  const record = getSelected();
  for (const radio of $("documents").querySelectorAll("input")) radio.checked = radio.value === id;
  $("selected-name").textContent = record ? getName(record) : "No document selected";
  $("selected-id").textContent = id;
  $("selected-actions").hidden = !record;
}

function clearAnswers() {
  $("with").textContent = "";
  $("without").textContent = "";
}

// The server returns the stored document if it already has this text, so there is never a second copy.
async function addDocument(path, body) {
  const record = await (await sendRequest("POST", path, body)).json();
  const isKnown = documents.some(({ id }) => id === record.id);
  await loadDocuments(record.id);
  return isKnown ? `The server already has this text, as “${getName(record)}”.` : `Added “${getName(record)}”.`;
}

async function addText() {
  const text = $("text").value;
  if (!text.trim()) throw new UserError("Paste some text first.");
  const name = $("name").value.trim() || truncateText(text.trim().split("\n")[0], DEFAULT_NAME_CHARACTERS);
  setStatus("Adding the text…");
  const message = await addDocument("documents", { text: text.toWellFormed(), name: name.toWellFormed(), deduplicate: true });
  if ($("text").value === text) $("add-form").reset();
  return message;
}

async function addFiles(files) {
  const messages = [];
  let hasError = false;
  for (const file of files) {
    setStatus(`Reading ${file.name}…`);
    try {
      await file.slice(0, 1).arrayBuffer().catch(() => {
        throw new UserError("The browser cannot read it. If it is a directory, add its files.");
      });
      const name = [...file.name].slice(-MAX_NAME_CHARACTERS).join("");
      const query = new URLSearchParams({ name, deduplicate: true, skip_scanned_pages: $("skip-scanned").checked });
      messages.push(await addDocument(`documents/files?${query}`, file));
    } catch (error) {
      if (!(error instanceof UserError)) throw error;
      messages.push(error.message.includes(file.name) ? error.message : `${file.name}: ${error.message}`);
      hasError = true;
    }
  }
  if (hasError) throw new UserError(messages.join("\n"));
  return messages.join("\n");
}

async function streamAnswer(model, question, target) {
  const messages = [{ role: "user", content: question }];
  const response = await sendRequest("POST", "chat/completions", { model, messages, max_tokens: MAX_ANSWER_TOKENS, stream: true });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (let block; !(block = await reader.read()).done; ) {
    const events = (buffer + block.value).split("\n\n");
    buffer = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const { error, choices } = JSON.parse(data);
      if (error) throw new UserError(error.message);
      target.textContent += choices[0].delta.content + (choices[0].finish_reason === "length" ? " …" : "");
    }
  }
  throw new UserError(CONNECTION_ERROR);
}

async function askQuestion() {
  const question = $("question").value.trim().toWellFormed();
  if (!question) throw new UserError("Type a question first.");
  if (!getSelected() && $("text").value.trim()) await addText();
  if (!getSelected()) throw new UserError("Add a document, or select one.");
  clearAnswers();
  setStatus("Answering…");
  await Promise.all([streamAnswer(selectedId, question, $("with")), streamAnswer("base", question, $("without"))]);
}

async function downloadAdapter() {
  const record = getSelected();
  setStatus("Making one adapter of the whole document…");
  const archive = await (await sendRequest("GET", `documents/${record.id}/adapter`)).blob();
  const link = createElement("a", { href: URL.createObjectURL(archive), download: `${getName(record)}.adapter.zip` });
  link.click();
  URL.revokeObjectURL(link.href);
}

async function deleteDocument() {
  const record = getSelected();
  if (!confirm(`Delete “${getName(record)}” from the server? This cannot be undone.`)) return;
  await sendRequest("DELETE", `documents/${record.id}`);
  await loadDocuments();
  const copy = documents.find(({ sha256 }) => sha256 && sha256 === record.sha256); // another client may have added one
  return `Deleted “${getName(record)}” from the server.` + (copy ? ` “${getName(copy)}” still has the same text.` : "");
}

async function submitKey() {
  await loadDocuments();
  $("key-form").hidden = true;
}

for (const [id, action] of Object.entries({ "key-form": submitKey, "add-form": addText, "ask-form": askQuestion })) {
  $(id).addEventListener("submit", (event) => {
    event.preventDefault();
    runOperation(action);
  });
}
$("download").addEventListener("click", () => runOperation(downloadAdapter));
$("delete").addEventListener("click", () => runOperation(deleteDocument));
$("cancel").addEventListener("click", () => operation?.abort());
$("documents").addEventListener("change", (event) => selectDocument(event.target.value));
$("text").addEventListener("input", () => operation || selectDocument("")); // the next question is about this text
$("file").addEventListener("change", () => {
  const files = [...$("file").files];
  $("file").value = ""; // or choosing the same file again would fire no event
  runOperation(() => addFiles(files));
});
addEventListener("input", () => operation || setStatus(""));
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  const files = [...event.dataTransfer.files];
  if (!files.length) return;
  event.preventDefault();
  runOperation(() => addFiles(files));
});

selectDocument(selectedId);
runOperation(loadDocuments);
