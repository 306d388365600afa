"""The file server's process. It takes commands on its input, one JSON line each."""

import asyncio
import json
import os
import random
import sys
import time
from urllib.parse import parse_qsl, unquote

import answers
from hub import Hub


class Site:
    def __init__(self, folder):
        self.folder, self.buckets, self.hub = folder, answers.Buckets(), Hub()
        self.publish = self.hub.publish
        self.waiting = 0
        self.reset()

    def reset(self):
        self.settings = {"latency": 0, "ranges": True, "lengths": True, "etags": True, "failing": 0}
        self.settings |= {"largest": None, "region": None}
        self.chance = random.Random(0)
        self.faults, self.log = [], []

    def set(self, **settings):
        assert settings.keys() <= self.settings.keys(), settings
        self.settings |= settings

    def inject(self, **fault):
        self.faults.append(fault)

    def expire_links(self):
        self.hub.signature += 1

    def requests(self):
        log, self.log = self.log, []
        return log

    async def connection(self, reader, writer):
        try:
            while await self._exchange(reader, writer):
                pass
        except (OSError, EOFError, asyncio.CancelledError):
            pass
        finally:
            writer.close()

    async def _exchange(self, reader, writer):
        """Answer one request, and say whether the connection stays open."""
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        method, target, _ = first.split(" ")
        pairs = (line.split(":", 1) for line in lines)
        headers = {name.lower(): value.strip() for name, value in pairs}
        sent = await reader.readexactly(int(headers.get("content-length", 0)))
        raw_path, _, raw_query = target.removeprefix(self.hub.url).partition("?")  # As a proxy.
        path, query = unquote(raw_path), dict(parse_qsl(raw_query))
        fault = self._fault(unquote(target))
        if "status" in fault:
            body = fault.get("body", "").encode()
            answer = answers.Answer(fault["status"], fault.get("headers", {}), body)
        elif refused := answers.wrong_region(headers, self.settings["region"]):
            answer = refused
        elif "list-type" in query or "comp" in query:
            answer = self.buckets.list(self.folder + path.rstrip("/"), query)
        else:
            answer = self.hub.answer(raw_path, query, headers, self.settings)
            answer = answer or answers.file(self.folder + path, headers, self.settings)

        self.waiting += 1
        self.log.append(
            {"method": method, "path": path, "query": query, "headers": headers}
            | {"time": time.monotonic(), "waiting": self.waiting, "status": answer.status}
            | {"start": answer.start, "size": answer.size * (method == "GET")}
            | {"body": sent.decode(errors="replace")}
        )
        await asyncio.sleep(self.settings["latency"])
        self.waiting -= 1

        limit = fault.get("cut", fault.get("stall"))
        if limit != -1:
            await self._send(writer, method, answer, limit)
        if "stall" in fault:
            await reader.read()
        return limit is None and self.settings["lengths"]

    async def _send(self, writer, method, answer, limit):
        length = answer.size or len(answer.body)
        framing = (
            {"Content-Length": length} if self.settings["lengths"] else {"Connection": "close"}
        )
        lines = [f"{name}: {value}\r\n" for name, value in (framing | answer.headers).items()]
        head = f"HTTP/1.1 {answer.status} -\r\n{''.join(lines)}\r\n".encode()
        count = 0 if method == "HEAD" else length if limit is None else min(limit, length)
        if answer.file is None:
            writer.write(head + answer.body[:count])
            return
        with open(answer.file, "rb") as file:
            if count <= 256 << 10:
                writer.write(head + os.pread(file.fileno(), count, answer.start))
                return
            writer.write(head)
            await writer.drain()
            await asyncio.get_running_loop().sendfile(writer.transport, file, answer.start, count)

    def _fault(self, target):
        for fault in self.faults:
            if fault["times"] and fault["match"] in target:
                if fault["skip"]:
                    fault["skip"] -= 1
                    break
                fault["times"] -= 1
                return fault
        if self.chance.random() < self.settings["failing"]:
            cuts = [{"cut": -1}, {"cut": int(2 ** self.chance.uniform(0, 22))}]
            return self.chance.choice([*({"status": code} for code in (429, 500, 503)), *cuts])
        return {}


async def main(folder):
    site = Site(folder)
    servers = [
        await asyncio.start_server(site.connection, "127.0.0.1", 0, backlog=1024) for _ in range(2)
    ]
    site.hub.url, site.hub.cdn = (
        f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}" for server in servers
    )
    print(json.dumps(site.hub.url), flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        command, arguments = json.loads(line)
        print(json.dumps(getattr(site, command)(**arguments)), flush=True)
    os._exit(0)  # Stalled connections would hold up a tidy end.


if __name__ == "__main__":
    asyncio.run(main(os.path.abspath(sys.argv[1])))
