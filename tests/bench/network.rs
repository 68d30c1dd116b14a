//! Simulated hosts, each in its own network namespace and on its own shaped link to one bridge.

use std::{
    fs::File,
    net::TcpListener,
    process::Command,
    sync::{
        Once,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use nix::sched::{CloneFlags, setns, unshare};

use crate::harness::TestOrigin;

/// The address of the benchmark's own namespace, which is on the bridge with no limit.
pub const BRIDGE_ADDRESS: &str = "10.76.0.1";

/// The namespace exists for as long as this, or any socket or process in it.
pub struct Host {
    namespace: File,
    pub address: String,
}

impl Host {
    /// The link carries this many bytes a second in each direction, headers included. It has jumbo
    /// frames, as a cloud's network does.
    pub fn with_link(bytes_per_second: u64) -> Self {
        static BRIDGE: Once = Once::new();
        static HOSTS: AtomicU32 = AtomicU32::new(0);
        BRIDGE.call_once(|| {
            run_script(&format!(
                "ip link add name bench mtu 9000 type bridge
                 ip addr add {BRIDGE_ADDRESS}/16 dev bench; ip link set bench up"
            ));
        });
        let number = HOSTS.fetch_add(1, Relaxed);
        let address = format!("10.76.{}.{}", 1 + number / 200, 1 + number % 200);
        // The burst lasts for a few ticks of the timer, or the link would stay below its rate.
        let burst = (bytes_per_second / 100).max(256 << 10);
        let shaping = format!("root tbf rate {bytes_per_second}bps burst {burst} latency 50ms");

        // This runs on a new thread, because `unshare` moves the thread that calls it.
        let create = || {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            run_script(&format!(
                "ip link add name inner mtu 9000 type veth peer name host{number} mtu 9000 netns {}
                 ip addr add {address}/16 dev inner; ip link set inner up; ip link set lo up
                 tc qdisc add dev inner {shaping}",
                std::process::id()
            ));
            File::open("/proc/thread-self/ns/net").unwrap()
        };
        let namespace = std::thread::scope(|scope| scope.spawn(create).join().unwrap());
        run_script(&format!(
            "ip link set host{number} master bench up; tc qdisc add dev host{number} {shaping}"
        ));
        Self { namespace, address }
    }

    /// The sockets that `work` opens, and the processes that it starts, belong to this host.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter_and_work = || {
            setns(&self.namespace, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(enter_and_work).join().unwrap())
    }
}

/// Starts a test origin on a host of its own, whose link has this rate.
pub fn origin_behind_link(bytes_per_second: u64) -> TestOrigin {
    let host = Host::with_link(bytes_per_second);
    let bind = |port: u16| TcpListener::bind((host.address.as_str(), port)).unwrap();
    TestOrigin::on(host.run(|| [bind(8080), bind(8081)]), None)
}

fn run_script(script: &str) {
    let status = Command::new("sh").args(["-ec", script]).status().unwrap();
    assert!(status.success(), "{script}; use tests/bench/run");
}
