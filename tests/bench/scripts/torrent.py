"""One node of a libtorrent swarm. Usage: seed|fetch FOLDER OWN_ADDRESS OTHER_ADDRESS...

The seed makes `model.torrent` of the file in its folder. A fetching node starts once the file `go`
exists. Each node prints "ready" when it is set up, and "done" when it has the file. It then goes on
serving the others.
"""

import os
import sys
import time

import libtorrent as lt

PORT = 6881
role, folder, own_address, *others = sys.argv[1:]

if role == "seed":
    files = lt.file_storage()
    lt.add_files(files, os.path.join(folder, os.listdir(folder)[0]))
    maker = lt.create_torrent(files, 1 << 20, lt.create_torrent.v1_only)
    lt.set_piece_hashes(maker, folder)
    with open("model.torrent", "wb") as torrent_file:
        torrent_file.write(lt.bencode(maker.generate()))

session = lt.session(
    lt.high_performance_seed()
    | {
        "listen_interfaces": f"{own_address}:{PORT}",
        "enable_dht": False,
        "enable_lsd": False,
        "enable_upnp": False,
        "enable_natpmp": False,
        "enable_incoming_utp": False,
        "enable_outgoing_utp": False,
        "allow_multiple_connections_per_ip": False,
    }
)
parameters = lt.add_torrent_params()
parameters.ti = lt.torrent_info("model.torrent")
parameters.save_path = folder
parameters.flags &= ~(lt.torrent_flags.auto_managed | lt.torrent_flags.paused)
if role == "seed":
    parameters.flags |= lt.torrent_flags.seed_mode
torrent = session.add_torrent(parameters)
print("ready", file=sys.stderr, flush=True)

while not os.path.exists("go"):
    time.sleep(0.01)
for address in others:
    torrent.connect_peer((address, PORT))
while not torrent.status().is_seeding:
    time.sleep(0.05)
print("done", file=sys.stderr, flush=True)
time.sleep(3600)
