"""DBOS: a workflow whose steps are the model and the tool, over plain dicts."""

from dbos import DBOS, SetWorkflowID

from tests.bench.contenders import Contender, plain


class Adapter(Contender):
    def open(self):
        url = self.database
        if self.work.store == "sqlite":
            plain.connect(self.database).close()  # WAL lasts; DBOS's own journal is slower
            url = f"sqlite:///{self.database}"
        config = {
            "name": "bench",
            "system_database_url": url,
            "application_version": "1",
            "log_level": "ERROR",
            "enable_otlp": False,
            "use_listen_notify": False,
        }
        DBOS(config=config)
        self.turns = {}
        self.agent = self._async_workflow() if self.work.asynchronous else self._workflow()
        DBOS.launch()

    def _workflow(self):
        @DBOS.step()
        def model(messages):
            return plain.reply(self.work, messages)

        @DBOS.step()
        def child_model(messages):
            return plain.child_reply(messages)

        @DBOS.step()
        def lookup(n, context):
            return self.work.lookup(n, context)

        def loop(messages, context, model, tool):
            while True:
                messages.append(reply := model(messages))
                if not reply["tool_calls"]:
                    return messages
                for call in reply["tool_calls"]:
                    messages.append(plain.result(call, tool(call["input"]["n"], context)))

        @DBOS.workflow()
        def child(n, context):
            return loop([plain.user(str(n))], context, child_model, lookup)[-1]["text"]

        @DBOS.workflow()
        def agent(prompt, context, earlier=None):
            # A turn names the one before it, as passing the messages would store them twice.
            messages = DBOS.get_result(earlier) if earlier else []
            tool = child if self.work.delegated else lookup
            return loop([*messages, plain.user(prompt)], context, model, tool)

        return agent

    def _async_workflow(self):
        @DBOS.step()
        async def model(messages):
            await self.wait_for_model()
            return plain.reply(self.work, messages)

        @DBOS.step()
        async def lookup(n):
            return self.work.lookup(n)

        @DBOS.workflow()
        async def agent(prompt):
            messages = [plain.user(prompt)]
            while True:
                messages.append(reply := await model(messages))
                if not reply["tool_calls"]:
                    return messages
                for call in reply["tool_calls"]:
                    messages.append(plain.result(call, await lookup(call["input"]["n"])))

        return agent

    def run(self, run_id):
        with SetWorkflowID(run_id):
            return self.agent(self.work.prompt, self.context)

    async def arun(self, run_id):
        with SetWorkflowID(run_id):
            return await self.agent(self.work.prompt)

    def follow_up(self, run_id):
        turns = self.turns.setdefault(run_id, [run_id])
        turns.append(f"{run_id}-{len(turns)}")
        with SetWorkflowID(turns[-1]):
            return self.agent(self.work.prompt, self.context, turns[-2])

    def saved(self, run_id):
        handle = DBOS.retrieve_workflow(self.turns.get(run_id, [run_id])[-1])
        return handle.get_result()

    read = staticmethod(plain.transcript)

    def close(self):
        DBOS.destroy()
