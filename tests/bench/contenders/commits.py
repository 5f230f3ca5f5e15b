"""The floor for a durable step: each message in a synced SQLite commit, and nothing else."""

from tests.bench.contenders import Contender, plain
from tests.bench.work import Transcript


class Adapter(Contender):
    def open(self):
        self.connection = plain.connect(self.database)
        self.connection.isolation_level = None
        self.connection.execute("CREATE TABLE messages (run_id, role, content)")

    def run(self, run_id):
        messages = []

        def commit(*message):
            self.connection.execute("INSERT INTO messages VALUES (?, ?, ?)", (run_id, *message))
            messages.append(message)

        commit("user", self.work.prompt)
        for step in range(self.work.steps):
            text, numbers = self.work.reply(step)
            commit("assistant", text)
            for n in numbers:
                commit("tool", self.work.lookup(n))
        return messages

    def saved(self, run_id):
        query = "SELECT role, content FROM messages WHERE run_id = ? ORDER BY rowid"
        return self.connection.execute(query, [run_id]).fetchall()

    read = staticmethod(Transcript.of)
