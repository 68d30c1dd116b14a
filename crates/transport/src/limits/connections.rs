//! Limits a listener's connections, so that they never take the descriptors that files need.
//!
//! A connection with no call in progress is *idle*. To make room for a new connection, the one that
//! has been idle the longest is closed. So idle connections cannot keep a caller out.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use nix::sys::resource::{Resource, getrlimit};
use tokio_util::sync::CancellationToken;

use crate::KEEPALIVE;

const MAX_CONNECTIONS: usize = 16_384;
/// A handshake counts as idle, and thousands of daemons connect at once after a failover.
const MAX_IDLE_CONNECTIONS: usize = 4096;
/// A new connection has this long for its handshake and its first request.
const MIN_IDLE_TIME: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// Each time that this many more connections are open, a new one is pinged less often.
const CONNECTIONS_PER_PING_STEP: usize = 256;
const MAX_PING_INTERVAL: Duration = Duration::from_secs(60);

pub struct Connections {
    pub limit: usize,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    open: usize,
    last_id: u64,
    /// Cancelling a token closes its connection.
    idle: BTreeMap<IdleSince, CancellationToken>,
}

/// The time, and the connection's id.
type IdleSince = (Instant, u64);

pub struct Connection {
    connections: Arc<Connections>,
    id: u64,
    pub closed: CancellationToken,
    pub ping_interval: Duration,
    state: Mutex<State>,
}

struct State {
    calls: usize,
    idle_since: IdleSince,
}

/// Keeps its connection from counting as idle.
pub struct Busy(Arc<Connection>);

/// Pings are most of what a large fleet costs at rest.
fn ping_interval(open: usize) -> Duration {
    let steps = open.div_ceil(CONNECTIONS_PER_PING_STEP) as u32;
    (KEEPALIVE * steps).min(MAX_PING_INTERVAL)
}

impl Connections {
    /// Half of the process's descriptors are left for files and for outgoing connections.
    pub fn new() -> Arc<Self> {
        let (descriptors, _) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or((1024, 1024));
        Arc::new(Self {
            limit: (descriptors / 2).min(MAX_CONNECTIONS as _) as usize,
            table: Mutex::default(),
        })
    }

    /// Waits for room. Returns `None` if the limit is reached, and every connection has a call.
    pub async fn admit(self: &Arc<Self>) -> Option<Arc<Connection>> {
        loop {
            {
                let mut table = self.table.lock().unwrap();
                if table.open < self.limit && table.idle.len() < MAX_IDLE_CONNECTIONS {
                    return Some(self.add(&mut table));
                }
                let longest_idle = table.idle.first_entry()?;
                if longest_idle.key().0.elapsed() >= MIN_IDLE_TIME {
                    longest_idle.remove().cancel();
                    return Some(self.add(&mut table));
                }
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    fn add(self: &Arc<Self>, table: &mut Table) -> Arc<Connection> {
        table.open += 1;
        table.last_id += 1;
        let idle_since = (Instant::now(), table.last_id);
        let closed = CancellationToken::new();
        table.idle.insert(idle_since, closed.clone());
        Arc::new(Connection {
            connections: self.clone(),
            id: table.last_id,
            closed,
            ping_interval: ping_interval(table.open),
            state: Mutex::new(State {
                calls: 0,
                idle_since,
            }),
        })
    }
}

impl Connection {
    pub fn begin_call(self: &Arc<Self>) -> Busy {
        let mut state = self.state.lock().unwrap();
        state.calls += 1;
        if state.calls == 1 {
            self.connections
                .table
                .lock()
                .unwrap()
                .idle
                .remove(&state.idle_since);
        }
        Busy(self.clone())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let connection = &self.0;
        let mut state = connection.state.lock().unwrap();
        state.calls -= 1;
        if state.calls == 0 {
            state.idle_since = (Instant::now(), connection.id);
            let mut table = connection.connections.table.lock().unwrap();
            table
                .idle
                .insert(state.idle_since, connection.closed.clone());
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut table = self.connections.table.lock().unwrap();
        table.open -= 1;
        table.idle.remove(&self.state.get_mut().unwrap().idle_since);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_listener_with_many_connections_pings_less_often() {
        let seconds = [1, 256, 257, 1280, 1281, 16_384].map(|open| ping_interval(open).as_secs());
        assert_eq!(seconds, [10, 10, 20, 50, 60, 60]);
    }
}
