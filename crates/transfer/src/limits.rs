//! How much of the machine and the network transfers may use.

use std::time::Duration;

use modelcache_store::hash::PIECE_BYTES;

use crate::machine::Machine;

const MIB: u64 = 1 << 20;
/// The memory that allows one connection to an origin. A busy one has up to four buffers of 400 KiB
/// in the HTTP client.
const BYTES_PER_CONNECTION: u64 = 2 * MIB;

/// These are upper bounds. Within them, a download follows what it measures.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub hashing_threads: usize,
    /// These mostly wait for the disk, so there may be more of them than cores.
    pub disk_threads: usize,
    /// Downloads from origins use it for their connections and their pieces.
    /// Beyond that, pieces from peers may take half as much, and pieces for peers a quarter.
    pub memory_bytes: u64,
    /// The requests to origins that are in flight. The downloads that are moving share them.
    pub origin_connections: usize,
    pub max_range_bytes: u64,
    /// How much one batch may have requested from its origin and not yet hashed. Those bytes wait
    /// in the page cache.
    pub read_ahead_bytes: u64,
    /// A file fails once its origin has made no progress for this long.
    pub retry_for: Duration,
    /// In bytes a second.
    pub origin_bandwidth: Option<u64>,
    /// In bytes a second. It applies to receiving and to sending separately.
    pub peer_bandwidth: Option<u64>,
}

impl Limits {
    /// It keeps a command's whole process under 256 MiB.
    pub const COMMAND_MEMORY_BYTES: u64 = 192 * MIB;

    /// With all connections in use, this leaves the pieces a sixth of the memory.
    pub(crate) const PIECE_BYTES_CEDED_TO_A_REQUEST: u32 = (BYTES_PER_CONNECTION / 3) as u32;

    /// The memory for a daemon: 64 MiB for each core, but at most a quarter of the machine's.
    pub fn daemon_memory_bytes(machine: Machine) -> u64 {
        let wanted = (machine.cores as u64 * 64 * MIB).min(machine.memory_bytes / 4);
        wanted.clamp(Self::COMMAND_MEMORY_BYTES, 2048 * MIB)
    }

    pub fn sized(machine: Machine, memory_bytes: u64) -> Self {
        let connections = memory_bytes / BYTES_PER_CONNECTION;
        Self {
            hashing_threads: machine.cores.clamp(2, 32),
            disk_threads: machine.cores.clamp(8, 32),
            memory_bytes,
            origin_connections: connections.clamp(1, 1024) as usize,
            max_range_bytes: 32 * MIB,
            read_ahead_bytes: machine.memory_bytes / 2,
            retry_for: Duration::from_secs(60),
            origin_bandwidth: None,
            peer_bandwidth: None,
        }
    }

    /// The pieces from origins that may wait in memory to be hashed. Others wait on disk. Each
    /// request in flight takes [`Self::PIECE_BYTES_CEDED_TO_A_REQUEST`] of it.
    pub(crate) fn origin_piece_bytes(&self) -> usize {
        (self.memory_bytes / 2) as usize
    }

    pub(crate) fn peer_piece_bytes(&self) -> usize {
        (self.memory_bytes / 2) as usize
    }

    /// The pieces that have been read back from the disk: two for each file that can be hashed.
    pub(crate) fn read_back_bytes(&self) -> usize {
        let wanted = 2 * self.hashing_threads * PIECE_BYTES;
        wanted.min(self.memory_bytes as usize / 12).max(PIECE_BYTES)
    }

    /// How many pieces are sent to peers at once.
    pub(crate) fn served_pieces(&self) -> usize {
        (self.memory_bytes as usize / 4 / PIECE_BYTES).max(4)
    }
}

impl Default for Limits {
    /// The limits of a command that runs on this machine.
    fn default() -> Self {
        Self::sized(Machine::detect(), Self::COMMAND_MEMORY_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_daemons_connections_grow_with_cores_and_memory_together() {
        let connections = |cores, gib: u64| {
            let machine = Machine {
                cores,
                memory_bytes: gib << 30,
            };
            Limits::sized(machine, Limits::daemon_memory_bytes(machine)).origin_connections
        };
        assert_eq!(connections(2, 64), 96);
        assert_eq!(connections(96, 1), 128);
        assert_eq!(connections(96, 4), 512);
        assert_eq!(connections(192, 2048), 1024);
    }
}
