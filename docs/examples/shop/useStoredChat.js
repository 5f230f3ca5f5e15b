// `useChat` for a Turnwheel backend. Copy this file into your app.
// The messages come from the server alone, so the page always shows what a reload would.
import { convertFileListToFileUIParts, generateId } from "ai";
import { useEffect, useRef, useState } from "react";

const OFFLINE = "We could not reach the chat. Please check whether that went through.";

export function useStoredChat({ id, api = "/api/chat", headers, onToolCall, onData }) {
  const url = `${api}/${encodeURIComponent(id)}`;
  const { messages, isConnected } = useLiveMessages(`${url}/live`, headers, onData);
  const [requests, setRequests] = useState(0);
  const [failure, setFailure] = useState();
  const kept = useRef();
  const ran = useRef(new Set());

  // Resolves to whether the server confirmed it. What a person pressed is never sent again unasked.
  async function post(to, body, insists) {
    setFailure();
    setRequests((count) => count + 1);
    const response = await fetch(to, {
      method: "POST",
      headers: { ...headers, "content-type": "application/json", prefer: "return=minimal" },
      body: JSON.stringify({ id, ...body }),
    }).catch(() => new Response(OFFLINE, { status: 503 }));
    setRequests((count) => count - 1);
    if (!response.ok) setFailure({ id, body, error: new Error(await response.text()) });
    if (!insists || response.status < 500) return response.ok;
    await new Promise((resolve) => setTimeout(resolve, 2000));
    return post(to, body, insists);
  }
  const answer = (part, insists) => post(api, { message: { id: "answer", role: "assistant", parts: [part] } }, insists);
  const hasArrived = messages.some((each) => each.id === failure?.body?.message?.id);
  const failed = failure?.id === id && (failure.body?.trigger || !hasArrived) ? failure : undefined;

  useEffect(() => {
    for (const { type, state, providerExecuted, toolCallId, input } of messages.flatMap((each) => each.parts)) {
      if (state !== "input-available" || providerExecuted || ran.current.has(url + toolCallId)) continue;
      ran.current.add(url + toolCallId);
      onToolCall?.({ toolCall: { toolName: type.slice("tool-".length), toolCallId, input } });
    }
  });

  const isRunning = messages.some(({ metadata }) => metadata?.status === "running");
  return {
    id,
    messages,
    isConnected,
    error: failed?.error,
    status: isRunning ? "streaming" : requests ? "submitted" : failed ? "error" : "ready",
    async sendMessage({ text, files, parts, messageId }) {
      const dropped = kept.current && messages.slice(kept.current.length);
      const replaces = messageId ?? dropped?.find(({ role }) => role === "user")?.id;
      const attached = Array.isArray(files) ? files : await convertFileListToFileUIParts(files);
      parts ??= [...attached, { type: "text", text }];
      // A second try keeps its id, so it counts once even if the first arrived.
      const tried = failed?.body?.trigger ? undefined : failed?.body?.message;
      const isRetry = JSON.stringify(tried?.parts) === JSON.stringify(parts);
      return post(api, { message: { id: isRetry ? tried.id : generateId(), role: "user", parts }, replaces });
    },
    regenerate({ messageId } = {}) {
      const held = kept.current ?? messages;
      const end = held.findIndex((each) => each.id === messageId) + 1 || held.length;
      const message = held.slice(0, end).findLast(({ role }) => role === "user");
      return post(api, { message, trigger: "regenerate-message" });
    },
    stop: () => post(`${url}/cancel`),
    addToolApprovalResponse: (approval) => answer({ type: "tool", state: "approval-responded", approval }),
    addToolOutput: (result) => answer({ type: "tool", state: "output-available", ...result }, true),
    // assistant-ui edits by dropping messages just before it sends. That says where to go back to.
    setMessages(update) {
      kept.current = typeof update === "function" ? update(messages) : update;
      queueMicrotask(() => (kept.current = undefined));
    },
  };
}

function useLiveMessages(url, headers, onData) {
  const [live, setLive] = useState({});
  const latest = useRef();
  latest.current = { headers, onData };

  useEffect(() => {
    let connection, timer, messages = [];

    function apply({ type, ...event }) {
      if (type === "messages") messages = [...messages.slice(0, event.keep), ...event.messages];
      else if (type === "delta") messages = messages.with(event.at, extended(messages[event.at], event.text));
      else latest.current.onData?.({ type, ...event });
    }

    async function connect() {
      const own = (connection = new AbortController());
      const expectNews = () => {
        clearTimeout(timer);
        timer = setTimeout(() => own.abort(), 45_000); // The server is never silent for so long.
      };
      try {
        expectNews();
        const response = await fetch(url, { headers: latest.current.headers, signal: own.signal });
        const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
        for (let rest = "", chunk; response.ok && !(chunk = await reader.read()).done; ) {
          expectNews();
          const lines = chunk.value.split("\n");
          lines[0] = rest + lines[0];
          rest = lines.pop();
          for (const line of lines) if (line.startsWith("data: ")) apply(JSON.parse(line.slice(6)));
          setLive({ url, messages, isConnected: true });
        }
      } catch {} // Whatever ended it, the remedy is to connect again.
      if (own !== connection) return;
      setLive({ url, messages, isConnected: false });
      clearTimeout(timer);
      timer = setTimeout(connect, 500 + Math.random() * 1000);
    }

    function disconnect() {
      connection?.abort();
      connection = undefined;
      clearTimeout(timer);
    }

    // A browser has six HTTP/1.1 connections for a site, so a hidden tab gives its own up.
    const follow = () => (disconnect(), document.hidden || connect());
    follow();
    document.addEventListener("visibilitychange", follow);
    return () => (disconnect(), document.removeEventListener("visibilitychange", follow));
  }, [url]);

  return live.url === url ? live : { messages: NONE, isConnected: false };
}

const NONE = [];

function extended({ parts, ...message }, text) {
  return { ...message, parts: parts.with(-1, { ...parts.at(-1), text: parts.at(-1).text + text }) };
}
