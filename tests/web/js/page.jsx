// A page on the SDK's own `useChat`, as the manual of 0.2 had it.
import { useChat } from "@ai-sdk/react";
import { DefaultChatTransport } from "ai";
import { useEffect } from "react";
import { createRoot } from "react-dom/client";

async function load(id) {
  const response = await fetch(`/api/chat/${id}`);
  if (response.ok || response.status === 404) return response.ok ? response.json() : [];
  throw new Error(await response.text());
}

function Chat({ id, saved }) {
  const { messages, setMessages, sendMessage, addToolApprovalResponse, resumeStream, error } = useChat({
    id,
    messages: saved,
    transport: new DefaultChatTransport({
      // The server has the earlier messages, whose attachments would soon fill every request.
      prepareSendMessagesRequest: ({ id, messages, trigger, messageId }) => {
        const needed = messages.filter((each) => each.role !== "user" || each === messages.at(-1));
        return { body: { id, messages: needed, trigger, messageId } };
      },
    }),
    resume: saved.some(({ metadata }) => metadata?.status === "running"),
    sendAutomaticallyWhen: ({ messages }) =>
      messages.some(({ parts }) => parts.some((part) => part.state === "approval-responded")),
    async onFinish({ message, messages }) {
      if (message.metadata?.status === "overtaken") return setTimeout(resumeStream);
      // A stream writes one reply, so an earlier one that was left waiting is read again.
      const waits = (each) => ["waiting", "queued"].includes(each.metadata?.status);
      const earlier = messages.slice(0, -1).filter(waits).map(({ id }) => id);
      if (!earlier.length) return;
      const stored = await load(id);
      const fresh = (each) => stored.filter(({ id }) => id === each.id);
      setMessages((all) => all.flatMap((each) => (earlier.includes(each.id) ? fresh(each) : each)));
    },
  });
  const stop = () => fetch(`/api/chat/${id}/cancel`, { method: "POST" });

  useEffect(() => {
    if (!error || messages.at(-1)?.metadata?.status !== "running") return;
    const timer = setTimeout(resumeStream, 1000);
    return () => clearTimeout(timer);
  }, [error]);

  function send(event) {
    event.preventDefault();
    const { text, files } = event.target.elements;
    sendMessage({ text: text.value, files: files.files });
  }

  function show(part, key) {
    if (part.type === "text") return <p key={key}>{part.text}</p>;
    if (part.type === "file") return <img key={key} src={part.url} />;
    if (part.state !== "approval-requested") return null;
    const approve = () => addToolApprovalResponse({ id: part.approval.id, approved: true });
    return <button key={key} onClick={approve}>Approve</button>;
  }

  return (
    <main>
      {messages.map(({ id, role, parts, metadata }) => (
        <div key={id} className={role} data-status={metadata?.status}>{parts.map(show)}</div>
      ))}
      <form onSubmit={send}>
        <input name="text" />
        <input name="files" type="file" />
        <button>Send</button>
      </form>
      <button onClick={stop}>Stop</button>
    </main>
  );
}

const id = new URLSearchParams(location.search).get("chat");
const saved = await load(id);
createRoot(document.getElementById("root")).render(<Chat id={id} saved={saved} />);
