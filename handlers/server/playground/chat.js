// Chat state, and streaming requests to the chat completions route.

const ROOT = location.origin + location.pathname.replace(/\/playground\/*$/, "");
const CHAT_URL = `${ROOT}/v1/chat/completions`;

let messages = [];
let lastRequestBody = null; // the body of the most recent request
let sentImage = null; // data URLs
let attachedImage = null;
let abortController = null; // set while a request is in flight

function buildHeaders() {
  const key = getElement("key").value;
  return { "Content-Type": "application/json", ...(key && { "X-API-Key": key }) };
}

async function showModel() {
  const response = await fetch(`${ROOT}/v1/models`, { headers: buildHeaders() });
  const { data, error } = await response.json();
  getElement("model").textContent = data ? data[0].id : error.message;
}

function attachImage(url) {
  attachedImage = url;
  getElement("discard").hidden = !url;
  showImage(url ?? sentImage);
}

function attachFile(file) {
  if (!file) return;
  const reader = new FileReader();
  reader.onload = () => attachImage(reader.result);
  reader.readAsDataURL(file);
}

function buildDraftMessage() {
  const text = getElement("prompt").value.trim();
  if (!attachedImage) return text ? { role: "user", content: text } : null;
  const image = { type: "image_url", image_url: { url: attachedImage } };
  return { role: "user", content: text ? [image, { type: "text", text }] : [image] };
}

function buildRequestBody(message) {
  const readNumber = (id) => (getElement(id).value === "" ? undefined : getElement(id).valueAsNumber);
  const labels = getElement("labels").value.split(",").map((label) => label.trim()).filter(Boolean);
  return {
    messages: [...messages, message],
    max_tokens: readNumber("max-tokens"),
    temperature: readNumber("temperature"),
    choices: labels.length ? labels : undefined,
  };
}

async function* streamChunks(body, signal) {
  const streamingBody = { ...body, stream: true, stream_options: { include_usage: true } };
  const response = await fetch(CHAT_URL, {
    method: "POST",
    headers: buildHeaders(),
    body: JSON.stringify(streamingBody),
    signal,
  });
  if (!response.ok) {
    const { error } = await response.json().catch(() => ({})); // a proxy's error may not be JSON
    throw new Error(error?.message ?? `The server returned status ${response.status}.`);
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let buffer = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The stream ended early.");
    const events = (buffer + value).split("\n\n");
    buffer = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function formatStats(usage, firstTokenMs, totalMs) {
  const cached = usage.prompt_tokens_details.cached_tokens;
  return [
    `${usage.prompt_tokens} tokens in${cached ? ` (${cached} cached)` : ""}`,
    `${usage.completion_tokens} out`,
    `first token after ${(firstTokenMs / 1000).toFixed(2)} s`,
    `${(totalMs / 1000).toFixed(2)} s total`,
  ].join(" · ");
}

// Streams the completion into `turn`. Returns its text, or null if it failed before any text.
async function streamCompletion(turn, body, signal) {
  const reasoning = appendElement(turn, "div", "reasoning");
  const text = appendElement(turn, "div", "text");
  const startTime = performance.now();
  let firstTokenMs = null;
  try {
    for await (const { choices, usage } of streamChunks(body, signal)) {
      const elapsedMs = performance.now() - startTime;
      firstTokenMs ??= elapsedMs;
      const { role, content = "", reasoning_content = "", ...fields } = choices[0]?.delta ?? {};
      reasoning.append(reasoning_content);
      text.append(content);
      drawFields(turn, fields);
      if (choices[0]?.finish_reason && !attachedImage) drawAnnotations(fields);
      if (usage) appendElement(turn, "div", "stats", formatStats(usage, firstTokenMs, elapsedMs));
      getElement("turns").scrollTop = getElement("turns").scrollHeight;
    }
    return text.textContent;
  } catch (error) {
    appendElement(turn, "div", signal.aborted ? "stats" : "error", signal.aborted ? "Stopped" : error.message);
    return text.textContent || null;
  }
}

async function sendMessage() {
  const message = buildDraftMessage();
  if (!message || !getElement("options").reportValidity()) return;
  const [history, promptText, image, previousImage] = [messages, getElement("prompt").value, attachedImage, sentImage];
  const userTurn = appendElement(getElement("turns"), "div", "turn user");
  if (image) Object.assign(appendElement(userTurn, "img"), { src: image, alt: "Attached image" });
  appendElement(userTurn, "div", "text", promptText.trim());
  const turn = appendElement(getElement("turns"), "div", "turn assistant streaming");
  turn.scrollIntoView({ block: "nearest" });

  lastRequestBody = buildRequestBody(message);
  sentImage = image ?? sentImage;
  attachImage(null);
  getElement("prompt").value = "";
  getElement("send").textContent = "Stop";
  abortController = new AbortController();
  const completion = await streamCompletion(turn, lastRequestBody, abortController.signal);
  abortController = null;
  getElement("send").textContent = "Send";
  turn.classList.remove("streaming");

  if (history !== messages) return; // the chat was reset during the request
  if (completion !== null) {
    messages.push(message, { role: "assistant", content: completion });
  } else {
    // Keep a rejected message out of the history, and restore it to the input for editing.
    getElement("prompt").value ||= promptText;
    sentImage = previousImage;
    attachImage(attachedImage ?? image);
  }
}

// Pass the body in a here-document, because an image can exceed the argument length limit.
function buildCurlCommand() {
  const draft = buildDraftMessage();
  const fallbackBody = lastRequestBody ?? buildRequestBody({ role: "user", content: "Hello" });
  const body = draft ? buildRequestBody(draft) : fallbackBody;
  const key = getElement("key").value ? ' -H "X-API-Key: $HANDLERS_API_KEY"' : "";
  const command = `curl '${CHAT_URL}' -H 'Content-Type: application/json'${key} --data-binary @-`;
  return `${command} <<'JSON'\n${JSON.stringify(body, null, 2)}\nJSON\n`;
}

getElement("copy").onclick = async () => {
  const command = buildCurlCommand();
  try {
    await navigator.clipboard.writeText(command);
    getElement("command").textContent = command.replace(/(;base64,.{24})[^"]+/g, "$1…");
    getElement("copied").textContent = "Copied to the clipboard, with any image in full.";
  } catch {
    getElement("command").textContent = command;
    getElement("copied").textContent = "Clipboard access is unavailable: select the command and copy it.";
  }
  getElement("curl").showModal();
};

getElement("reset").onclick = () => {
  abortController?.abort();
  [messages, lastRequestBody, sentImage] = [[], null, null];
  attachImage(null);
  getElement("turns").replaceChildren();
};

getElement("composer").onsubmit = (event) => {
  event.preventDefault();
  abortController ? abortController.abort() : sendMessage();
};

getElement("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!abortController) sendMessage();
};

getElement("choose").onclick = getElement("attach").onclick = () => getElement("file").click();
getElement("discard").onclick = () => attachImage(null);
getElement("key").onchange = showModel;
getElement("file").onchange = ({ target }) => {
  attachFile(target.files[0]);
  target.value = ""; // so that selecting the same file fires `change` again
};

document.onpaste = (event) => attachFile(event.clipboardData.files[0]);
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  attachFile(event.dataTransfer.files[0]);
};

showModel();
