// The page of docs/serving.md, with just enough markup for a browser test.
import { useChat } from "@ai-sdk/react";
import { DefaultChatTransport } from "ai";
import { useEffect } from "react";
import { createRoot } from "react-dom/client";

function Chat({ id, saved }) {
  const { messages, sendMessage, addToolApprovalResponse, resumeStream, error } = useChat({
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
    onFinish: ({ message }) => message.metadata?.status === "overtaken" && setTimeout(resumeStream),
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
const history = await fetch(`/api/chat/${id}`);
const saved = history.ok ? await history.json() : [];
createRoot(document.getElementById("root")).render(<Chat id={id} saved={saved} />);
