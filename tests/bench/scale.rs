//! Measures the real control plane and API server with 100 and with 1,000 simulated daemons, all in
//! one group.
//!
//! A run creates 100 models, waits until every daemon has them all, and then kills and restarts the
//! control plane.

use std::time::{Duration, Instant};

use crate::{
    fake_cluster::{FakeCluster, Size, statuses, wait_until, wait_until_connected},
    memory_mib,
    report::{Report, Table, Target},
};

const MODELS: usize = 100;
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long API writes are counted while nothing changes.
const REST: Duration = Duration::from_secs(30);
/// The target for how much a figure grows with ten times as many daemons.
const MAX_GROWTH: f64 = 12.0;
/// The target for the control plane's peak memory with 1,000 daemons.
const MEMORY_LIMIT_MIB: f64 = 512.0;

/// The results for one number of daemons. All writes are the control plane's, to the API server.
struct Figures {
    /// The time from the creation of the first model until every daemon has every model.
    seconds: f64,
    peak_memory_mib: f64,
    /// The writes that caching the models took.
    writes: usize,
    writes_at_rest: usize,
    /// The time from when the restarted control plane leads until every daemon is connected.
    reconnect_seconds: f64,
    writes_after_restart: usize,
}

/// A figure that grows with the number of daemons.
struct Growth {
    few: f64,
    many: f64,
}

impl Growth {
    fn ratio(&self) -> f64 {
        self.many / self.few
    }

    fn cells(&self, label: &str, suffix: &str) -> Vec<String> {
        vec![
            label.to_owned(),
            format!("{:.0}{suffix}", self.few),
            format!("{:.0}{suffix}", self.many),
            format!("{:.1}", self.ratio()),
        ]
    }

    fn target(&self) -> Target {
        Target {
            description: format!("at most {MAX_GROWTH}"),
            is_met: self.ratio() <= MAX_GROWTH,
        }
    }
}

pub fn measure() -> Report {
    let few = measure_in_new_cluster(100);
    let many = measure_in_new_cluster(1000);
    Report {
        table: Some(table_of(&few, &many)),
        note: "Every model's status was the same after the kill as before.".into(),
    }
}

fn table_of(few: &Figures, many: &Figures) -> Table {
    let mut table = Table::new(&["100 models", "100 daemons", "1,000 daemons", "Ratio"]);

    let time = Growth {
        few: few.seconds,
        many: many.seconds,
    };
    table.add_row(
        time.cells("Time until all are everywhere", " s"),
        Some(time.target()),
    );

    let memory = Growth {
        few: few.peak_memory_mib,
        many: many.peak_memory_mib,
    };
    let memory_target = Target {
        description: format!("at most {MAX_GROWTH}, and under {MEMORY_LIMIT_MIB} MiB"),
        is_met: memory.ratio() <= MAX_GROWTH && memory.many < MEMORY_LIMIT_MIB,
    };
    table.add_row(memory.cells("Peak memory", " MiB"), Some(memory_target));

    let writes = Growth {
        few: few.writes as f64,
        many: many.writes as f64,
    };
    table.add_row(writes.cells("API writes", ""), Some(writes.target()));

    let at_rest = vec![
        "API writes in 30 s at rest".to_owned(),
        few.writes_at_rest.to_string(),
        many.writes_at_rest.to_string(),
    ];
    let at_rest_target = Target {
        description: "none".into(),
        is_met: few.writes_at_rest == 0 && many.writes_at_rest == 0,
    };
    table.add_row(at_rest, Some(at_rest_target));

    let reconnect = vec![
        "After a kill, until all are back".to_owned(),
        format!("{:.0} s", few.reconnect_seconds),
        format!("{:.0} s", many.reconnect_seconds),
    ];
    table.add_row(reconnect, None);

    let after_restart = vec![
        "API writes for that".to_owned(),
        few.writes_after_restart.to_string(),
        many.writes_after_restart.to_string(),
    ];
    table.add_row(after_restart, None);
    table
}

fn measure_in_new_cluster(nodes: usize) -> Figures {
    let size = Size {
        nodes,
        groups: 1,
        namespaces: 1,
        other_pods: 0,
    };
    FakeCluster::with(size, run)
}

async fn run(cluster: &FakeCluster) -> Figures {
    let lab = &cluster.lab;
    let mut control_plane = cluster.start_control_plane(0, "this replica leads");
    cluster.observe_daemon_sets().await;
    let daemons = cluster.start_daemons(1);
    wait_until_connected(&daemons).await;
    let writes_at_start = cluster.wait_for_writes_to_stop().await;

    // Cache every model on every node.
    let started = Instant::now();
    for index in 0..MODELS {
        cluster.create_model(index).await;
    }
    cluster
        .wait_until_all_are_cached(&mut control_plane, POLL_INTERVAL)
        .await;
    let seconds = started.elapsed().as_secs_f64();
    let writes_when_cached = cluster.wait_for_writes_to_stop().await;
    let full_nodes = lab.sh("kubectl get cnode").matches("100/100").count();
    assert_eq!(full_nodes, cluster.size.nodes);

    // Change nothing for a while.
    tokio::time::sleep(REST).await;
    let writes_before_kill = lab.writes().len();
    let peak_mib_before_kill = memory_mib(&control_plane, "VmHWM");
    let statuses_before_kill = statuses(cluster.models().await);

    // Kill the control plane, and start a new one.
    control_plane.kill();
    let have_noticed = async || daemons.iter().all(|daemon| !daemon.is_connected());
    wait_until("all have noticed", POLL_INTERVAL, have_noticed).await;
    let new_control_plane = cluster.start_control_plane(0, "this replica leads");
    let restarted = Instant::now();
    wait_until_connected(&daemons).await;
    let reconnect_seconds = restarted.elapsed().as_secs_f64();
    let writes_at_end = cluster.wait_for_writes_to_stop().await;
    assert!(
        statuses(cluster.models().await) == statuses_before_kill,
        "a model's status has changed"
    );
    let peak_mib_after_kill = memory_mib(&new_control_plane, "VmHWM");

    Figures {
        seconds,
        peak_memory_mib: peak_mib_before_kill.max(peak_mib_after_kill),
        writes: writes_when_cached - writes_at_start,
        writes_at_rest: writes_before_kill - writes_when_cached,
        reconnect_seconds,
        writes_after_restart: writes_at_end - writes_before_kill,
    }
}
