// The customer's chat, and at /?staff=KEY the staff's list of questions.
import { useEffect, useState } from "react";
import { createRoot } from "react-dom/client";
import { useStoredChat } from "./useStoredChat.js";

const STATUSES = { waiting: "Waiting…", queued: "Queued", stopped: "Stopped" };
const CALL_STATES = { "input-available": "under way", "output-available": "done", "output-denied": "rejected" };

function Chat({ id }) {
  const chat = useStoredChat({
    id,
    onToolCall({ toolCall: { toolName, toolCallId } }) {
      if (toolName === "local_time") chat.addToolOutput({ toolCallId, output: new Date().toString() });
    },
  });
  const [text, setText] = useState("");
  const [edited, setEdited] = useState();

  async function send(event) {
    event.preventDefault();
    const picker = event.target.elements.files;
    setText("");
    setEdited();
    const attached = chat.messages.find(({ id }) => id === edited)?.parts.filter(({ type }) => type === "file");
    const files = picker.files.length ? picker.files : attached; // An edit keeps its files, unless new ones are picked.
    if (await chat.sendMessage({ text, files, messageId: edited })) return (picker.value = "");
    setText((typed) => typed || text); // A message that did not go out is not lost.
    setEdited(edited);
  }

  function edit({ id, parts }) {
    setEdited(id);
    setText(parts.flatMap((part) => part.text ?? []).join(""));
  }

  return (
    <main data-connected={chat.isConnected} data-status={chat.status}>
      <section>
        {chat.messages.map((message) => (
          <div key={message.id} className={message.role} data-status={message.metadata?.status}>
            {message.parts.map((part, key) => <Part key={key} part={part} chat={chat} />)}
            <small>{message.metadata?.notice ?? STATUSES[message.metadata?.status]}</small>
            {message.role === "user" && !message.metadata && <button onClick={() => edit(message)}>Edit</button>}
          </div>
        ))}
      </section>
      <output role="alert">{chat.error?.message ?? (chat.isConnected ? "" : "Connecting…")}</output>
      <form onSubmit={send}>
        <input name="text" aria-label="Message" value={text} onChange={(event) => setText(event.target.value)} />
        <input name="files" aria-label="Attachments" type="file" multiple />
        <button>{edited ? "Save" : "Send"}</button>
        {edited && <button type="button" onClick={() => setEdited()}>Cancel</button>}
        <button type="button" onClick={chat.stop}>Stop</button>
        <button type="button" onClick={() => chat.regenerate()} disabled={!chat.messages.length}>Regenerate</button>
      </form>
    </main>
  );
}

function Part({ part, chat }) {
  if (part.type === "text") return <p>{part.text}</p>;
  if (part.type === "reasoning") return <details><summary>Reasoning</summary>{part.text}</details>;
  if (part.type === "source-url") return <a href={part.url}>{part.title}</a>;
  if (part.type === "file") return <a href={part.url} download={part.filename}>{part.filename ?? "A file"}</a>;
  if (!part.toolCallId) return null;
  const answer = (approved) => () => chat.addToolApprovalResponse({ id: part.approval.id, approved });
  return (
    <aside>
      {part.type.slice("tool-".length)} <code>{JSON.stringify(part.input)}</code>{" "}
      {part.errorText ?? CALL_STATES[part.state] ?? (
        <>
          <button onClick={answer(true)}>Approve</button> <button onClick={answer(false)}>Reject</button>
        </>
      )}
    </aside>
  );
}

function Staff({ secret }) {
  const [questions, setQuestions] = useState([]);
  const headers = { authorization: `Bearer ${secret}`, "content-type": "application/json" };
  const answer = (id, approved) => () =>
    fetch("/staff/answers", { method: "POST", headers, body: JSON.stringify({ id, approved }) });

  useEffect(() => {
    const load = () => fetch("/staff/questions", { headers }).then((each) => each.ok && each.json().then(setQuestions));
    const timer = setInterval(load, 1000);
    return () => clearInterval(timer);
  }, []);

  return (
    <main>
      <h1>{questions.length} waiting</h1>
      {questions.map(({ id, tool, input, written_since }) => (
        <div key={id}>
          {tool} <code>{JSON.stringify(input)}</code>
          {written_since.map((text, key) => <p key={key}>The customer has since written: {text}</p>)}
          <button onClick={answer(id, true)}>Approve</button> <button onClick={answer(id, false)}>Reject</button>
        </div>
      ))}
    </main>
  );
}

const query = new URLSearchParams(location.search);
const page = query.has("staff") ? <Staff secret={query.get("staff")} /> : <Chat id={query.get("chat") ?? "help"} />;
createRoot(document.getElementById("root")).render(page);
