"""Echoes TCP and UDP on port 7, with asyncio."""

import asyncio


class Echo(asyncio.Protocol, asyncio.DatagramProtocol):
    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.transport.write(data)

    def datagram_received(self, data, address):
        self.transport.sendto(data, address)


async def main():
    loop = asyncio.get_running_loop()
    await loop.create_datagram_endpoint(Echo, ("0.0.0.0", 7))
    server = await loop.create_server(Echo, port=7)
    print("echoing", flush=True)
    await server.serve_forever()


asyncio.run(main())
