// assistant-ui, on the example's hook, or with ?stock on its own transport.
import { AssistantChatTransport, useAISDKRuntime } from "@assistant-ui/ai-sdk";
import { useChat } from "@ai-sdk/react";
import {
  ActionBarPrimitive as Action,
  AssistantRuntimeProvider,
  ComposerPrimitive as Composer,
  MessagePrimitive as Message,
  ThreadPrimitive as Thread,
} from "@assistant-ui/react";
import { createRoot } from "react-dom/client";
import { useStoredChat } from "../../../docs/examples/shop/useStoredChat.js";

const query = new URLSearchParams(location.search);
const transport = new AssistantChatTransport();
const useBackend = query.has("stock") ? (options) => useChat({ ...options, transport }) : useStoredChat;

const components = {
  UserMessage: () => <div><Message.Parts /><Action.Edit>Edit</Action.Edit></div>,
  AssistantMessage: () => <div><Message.Parts /><Action.Reload>Regenerate</Action.Reload></div>,
  EditComposer: () => <Composer.Root><Composer.Input name="edit" /><Composer.Send>Save</Composer.Send></Composer.Root>,
};

function Chat() {
  return (
    <AssistantRuntimeProvider runtime={useAISDKRuntime(useBackend({ id: query.get("chat") }))}>
      <Thread.Messages components={components} />
      <Composer.Root><Composer.Input name="text" /><Composer.Send>Send</Composer.Send></Composer.Root>
    </AssistantRuntimeProvider>
  );
}

createRoot(document.getElementById("root")).render(<Chat />);
