// The real clients against two processes of tests/web/shop.py, at $FIRST and $SECOND.
import assert from "node:assert/strict";
import { rmSync, writeFileSync } from "node:fs";
import { describe, it } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { HttpAgent } from "@ag-ui/client";
import * as ai7 from "ai";
import * as ai6 from "ai6";

const { FIRST, SECOND, SHOP_EFFECTS } = process.env;
const headers = { "x-user": "ada" };
const STORY = Array.from({ length: 40 }, (_, number) => `word${number} `).join("");
const PIXEL = "iVBORw0KGgo=";
const cancel = (id) => fetch(`${SECOND}/chat/${id}/cancel`, { method: "POST", headers });
const stored = async (id) => (await fetch(`${SECOND}/chat/${id}`, { headers })).json();
const textOf = (message) => message.parts.flatMap((part) => part.text ?? []).join("");
const toolOf = (message) => message.parts.find((part) => part.toolCallId);

async function until(holds) {
  for (let tries = 0; !holds(); tries++) {
    assert.ok(tries < 6000, `never came true: ${holds}`);
    await sleep(5);
  }
}

function openChat(ai, { id = crypto.randomUUID(), messages = [], ...options } = {}) {
  const state = {
    status: "ready",
    messages,
    snapshot: (value) => structuredClone(value),
    pushMessage: (message) => state.messages.push(structuredClone(message)),
    popMessage: () => state.messages.pop(),
    replaceMessage: (at, message) => (state.messages[at] = structuredClone(message)),
  };
  const transport = new ai.DefaultChatTransport({
    api: `${FIRST}/chat`,
    headers,
    prepareSendMessagesRequest: ({ id, messages, trigger, messageId }) => {
      const needed = messages.filter((each) => each.role !== "user" || each === messages.at(-1));
      return { body: { id, messages: needed, trigger, messageId } };
    },
    prepareReconnectToStreamRequest: () => ({ api: `${SECOND}/chat/${id}/stream` }),
  });
  const sendAutomaticallyWhen = ({ messages }) =>
    messages.some(({ parts }) => parts.some((part) => part.state === "approval-responded"));
  const Chat = class extends ai.AbstractChat {};
  return new Chat({ id, state, transport, sendAutomaticallyWhen, ...options });
}

async function holdsTheStoredChat(ai, chat) {
  const messages = await ai.validateUIMessages({ messages: await stored(chat.id) });
  const essence = (message) => [
    message.role,
    message.parts.map((part) => [part.type, part.text, part.toolCallId && part.state, part.output]),
  ];
  assert.equal(chat.error, undefined);
  assert.deepEqual(chat.messages.map(essence), messages.map(essence));
}

describe("the clients", { concurrency: true }, () => {
  for (const [name, ai] of Object.entries({ ai7, ai6 })) {
    const hasBegun = (chat) => chat.messages[1] && textOf(chat.messages[1]).includes("word2");

    it(`${name} chats, with an image and a shown tool`, async () => {
      const progress = [];
      const hold = `${SHOP_EFFECTS}.hold-${name}`;
      writeFileSync(hold, "");
      const chat = openChat(ai, { onData: (part) => progress.push(part.data.text) });
      const image = { type: "file", mediaType: "image/png", url: `data:image/png;base64,${PIXEL}` };
      await chat.sendMessage({ text: "hello", files: [image] });
      assert.equal(textOf(chat.lastMessage), "You said hello, with 1 images.");
      const sent = chat.sendMessage({ text: `ship ${name}` });
      await until(() => progress.length).finally(() => rmSync(hold));
      await sent;
      assert.deepEqual(toolOf(chat.lastMessage).output, { parcel: name });
      assert.deepEqual(new Set(progress), new Set(["Packing"]));
      await holdsTheStoredChat(ai, chat);
    });

    for (const approved of [true, false]) {
      it(`${name} answers ${approved} after a reload`, async () => {
        const before = openChat(ai);
        await before.sendMessage({ text: `refund ${name}-${approved}` });
        await holdsTheStoredChat(ai, before);
        const chat = openChat(ai, { id: before.id, messages: await stored(before.id) });
        await chat.resumeStream();
        await chat.addToolApprovalResponse({ id: toolOf(chat.lastMessage).approval.id, approved });
        await until(() => chat.lastMessage.metadata.status === "completed" && chat.status === "ready");
        assert.equal(toolOf(chat.lastMessage).state, approved ? "output-available" : "output-denied");
        await holdsTheStoredChat(ai, chat);
      });
    }

    it(`${name} approves after it has queued a message`, async () => {
      const chat = openChat(ai);
      await chat.sendMessage({ text: `refund ${name}-queued` });
      await chat.sendMessage({ text: "hurry" });
      await chat.addToolApprovalResponse({ id: toolOf(chat.messages[1]).approval.id, approved: false });
      await until(() => chat.messages[1].metadata.status === "overtaken" && chat.status === "ready");
      await chat.resumeStream();
      await holdsTheStoredChat(ai, chat);
    });

    it(`${name} edits and regenerates, and repeats no effect`, async () => {
      const chat = openChat(ai);
      for (const text of ["one", "two", "three"]) await chat.sendMessage({ text });
      await chat.sendMessage({ text: "dice", messageId: chat.messages[2].id });
      const thrown = textOf(chat.lastMessage);
      await chat.regenerate();
      assert.deepEqual(chat.messages.map(textOf).slice(0, 3), ["one", "You said one, with 0 images.", "dice"]);
      assert.notEqual(textOf(chat.lastMessage), thrown);
      await holdsTheStoredChat(ai, chat);
      await chat.sendMessage({ text: `ship ${name}-again` });
      await chat.regenerate();
      await holdsTheStoredChat(ai, chat);
    });

    it(`${name} runs a tool of its own, and shows reasoning and sources`, async () => {
      const chat = openChat(ai, {
        onToolCall: ({ toolCall }) => void chat.addToolOutput({ ...toolCall, output: { hour: 9 } }),
        sendAutomaticallyWhen: ai.lastAssistantMessageIsCompleteWithToolCalls,
      });
      await chat.sendMessage({ text: "time" });
      await until(() => chat.lastMessage.metadata.status === "completed" && chat.status === "ready");
      assert.deepEqual(toolOf(chat.lastMessage).output, { hour: 9 });
      await chat.sendMessage({ text: "think" });
      const types = chat.lastMessage.parts.map(({ type }) => type);
      assert.deepEqual(types, ["step-start", "reasoning", "text", "source-url"]);
      await holdsTheStoredChat(ai, chat);
    });

    it(`${name} stops, keeps what it saw, and goes on`, async () => {
      const chat = openChat(ai);
      const sent = chat.sendMessage({ text: "endless" });
      await until(() => hasBegun(chat));
      await fetch(`${FIRST}/chat/${chat.id}/cancel`, { method: "POST", headers });
      await sent;
      assert.equal(chat.lastMessage.metadata.status, "stopped");
      assert.ok(hasBegun(chat));
      await chat.sendMessage({ text: "again" });
      await holdsTheStoredChat(ai, chat);
    });

    it(`${name} drops, and resumes on a second process`, async () => {
      const chat = openChat(ai);
      const sent = chat.sendMessage({ text: "story" });
      await until(() => hasBegun(chat));
      await chat.stop();
      await sent;
      await chat.resumeStream();
      assert.deepEqual(chat.messages.map(textOf), ["story", STORY]);
      await holdsTheStoredChat(ai, chat);
    });

    it(`${name} is rid of a reply that broke off`, async () => {
      const chat = openChat(ai);
      await chat.sendMessage({ text: `flaky ${name}` });
      if (ai === ai6 && chat.error) await chat.resumeStream();
      assert.equal(textOf(chat.lastMessage), STORY);
      await holdsTheStoredChat(ai, chat);
    });
  }

  function openAgent(content) {
    const agent = new HttpAgent({ url: `${FIRST}/ag-ui`, headers, threadId: crypto.randomUUID() });
    agent.use((input, next) => next.run({ ...input, messages: input.messages.slice(-1) }));
    agent.addMessage({ id: "first", role: "user", content });
    return agent;
  }
  const contents = (agent) => agent.messages.map((message) => message.content);
  const hasBegun = (agent) => agent.messages[1]?.content?.includes("word2");

  it("AG-UI chats, with an image and a shown tool", async () => {
    const image = { type: "image", source: { type: "data", mimeType: "image/png", value: PIXEL } };
    const asked = [{ type: "text", text: "hello" }, image];
    const agent = openAgent(asked);
    await agent.runAgent();
    agent.addMessage({ id: "second", role: "user", content: "ship ag-ui" });
    await agent.runAgent();
    assert.deepEqual(contents(agent), [
      ...[asked, "You said hello, with 1 images."],
      ...["ship ag-ui", "One moment.", '{"parcel":"ag-ui"}', "It is done."],
    ]);
  });

  for (const approved of [true, false]) {
    it(`AG-UI answers an interrupt with ${approved}`, async () => {
      const agent = openAgent(`refund ag-ui-${approved}`);
      await agent.runAgent();
      const [interrupt] = agent.pendingInterrupts;
      assert.equal(interrupt.toolCallId, agent.messages[1].toolCalls[0].id);
      agent.url = `${SECOND}/ag-ui`;
      const entry = { interruptId: interrupt.id, status: "resolved", payload: { approved } };
      await agent.runAgent({ resume: [entry] });
      const ending = approved ? ["", "It is done."] : ["The call was rejected.", "That was refused."];
      assert.deepEqual(contents(agent).slice(1), ["One moment.", ...ending]);
    });
  }

  it("AG-UI edits under the same id or a new one, and regenerates", async () => {
    const agent = openAgent("one");
    await agent.runAgent();
    agent.setMessages([{ ...agent.messages[0], content: "dice" }]);
    await agent.runAgent();
    const [asked, thrown] = agent.messages;
    agent.setMessages([asked]);
    await agent.runAgent();
    assert.deepEqual([agent.messages.length, agent.messages[0].content], [2, "dice"]);
    assert.notEqual(agent.messages[1].content, thrown.content);
    agent.setMessages([{ id: "new", role: "user", content: "two" }]);
    await agent.runAgent({ forwardedProps: { replaces: asked.id } });
    assert.deepEqual(contents(agent), ["two", "You said two, with 0 images."]);
    assert.deepEqual(contents(agent), (await stored(agent.threadId)).map(textOf));
  });

  it("AG-UI runs a tool of its own, and shows reasoning and sources", async () => {
    const agent = openAgent("time");
    await agent.runAgent();
    agent.addMessage({ id: "t", role: "tool", toolCallId: agent.messages[1].toolCalls[0].id, content: "9:00" });
    await agent.runAgent();
    agent.addMessage({ id: "second", role: "user", content: "think" });
    await agent.runAgent();
    assert.deepEqual(contents(agent).slice(2), ["9:00", "It is done.", "think", "They ask when.", "At nine."]);
    assert.deepEqual(agent.messages.at(-1).metadata.sources, [{ url: "https://example.com/hours", title: "Hours" }]);
    const streamed = structuredClone(agent.messages);
    await agent.runAgent();
    assert.deepEqual(agent.messages, streamed);
  });

  it("AG-UI stops from a second process", async () => {
    const agent = openAgent("endless");
    let outcome;
    const ran = agent.runAgent({}, { onRunFinishedEvent: (end) => void (outcome = end.outcome) });
    await until(() => hasBegun(agent));
    await cancel(agent.threadId);
    await ran;
    assert.equal(outcome, "cancelled");
    assert.deepEqual(contents(agent), (await stored(agent.threadId)).map(textOf));
  });

  it("AG-UI drops, and resumes on a second process", async () => {
    const agent = openAgent("story");
    const ran = agent.runAgent();
    await until(() => hasBegun(agent));
    agent.abortRun();
    await ran;
    agent.url = `${SECOND}/ag-ui`;
    await agent.runAgent();
    assert.deepEqual(contents(agent), ["story", STORY]);
  });

  it("AG-UI is rid of a reply that broke off", async () => {
    const agent = openAgent("flaky ag-ui");
    await agent.runAgent();
    assert.deepEqual(contents(agent), ["flaky ag-ui", STORY]);
  });
});

it("a chat goes on after an attachment that is too large", async () => {
  const chat = openChat(ai7);
  const url = `data:image/png;base64,${"A".repeat(2 ** 24)}`;
  await chat.sendMessage({ text: "look", files: [{ type: "file", mediaType: "image/png", url }] });
  assert.ok(chat.error);
  await chat.sendMessage({ text: "hello" });
  assert.equal(textOf(chat.lastMessage), "You said hello, with 0 images.");
});
