//! Measures two replicas of the control plane with 5,000 simulated daemons, and with a tenth of
//! everything. The groups have 100 nodes in both, so one model's own work is the same.

use std::{
    fs,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use crate::{
    fake_cluster::{FakeCluster, Size, statuses, wait_until, wait_until_connected},
    fake_objects,
    harness::{Process, json},
    median, memory_mib,
    report::{Report, Table, Target},
    simulated::SimulatedDaemon,
};

const MODELS_PER_GROUP: usize = 40;
/// How many models are added and deleted, one at a time.
const ROUNDS: usize = 15;
const QUIET_BETWEEN_ROUNDS: Duration = Duration::from_secs(4);
const REST: Duration = Duration::from_secs(60);
/// How often a kubelet writes its Node's status while nothing changes.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(300);
const QUICK_POLL: Duration = Duration::from_millis(10);
const SLOW_POLL: Duration = Duration::from_secs(10);
/// The chart's limit for a replica.
const MEMORY_LIMIT_MIB: f64 = 1024.0;

struct Figures {
    seconds_to_fill: f64,
    leader_mib: f64,
    follower_mib: f64,
    rest: Rest,
    one_model: OneModel,
    takeover: Takeover,
}

struct Rest {
    writes: usize,
    percent_of_core: f64,
}

/// The medians for one model that is added and deleted again.
struct OneModel {
    seconds_to_add: f64,
    seconds_to_delete: f64,
    /// The messages to daemons of other groups, in all rounds.
    stray_messages: u64,
}

struct Takeover {
    /// From the kill until a daemon has been assigned a model that was created after it.
    seconds_to_assign: f64,
    seconds_to_reconnect: f64,
    peak_mib: f64,
}

pub fn measure() -> Report {
    let tenth = measure_with_groups(5);
    let full = measure_with_groups(50);
    let mut table = Table::new(&["Daemons", "500", "5,000"]);
    let mut add =
        |label: &str, format: fn(f64) -> String, figure: fn(&Figures) -> f64, limit: Limit| {
            let cells = vec![label.into(), format(figure(&tenth)), format(figure(&full))];
            table.add_row(cells, limit.target(figure(&tenth), figure(&full)));
        };
    let mib = |value| format!("{value:.0} MiB");
    let seconds = |value| format!("{value:.2} s");
    let count = |value| format!("{value:.0}");
    let memory = Limit::AtMost(MEMORY_LIMIT_MIB);
    add(
        "Caching all models, created at once",
        |value| format!("{value:.0} s"),
        |it| it.seconds_to_fill,
        Limit::None,
    );
    add("Peak memory of the leader", mib, |it| it.leader_mib, memory);
    add(
        "Peak memory of the follower",
        mib,
        |it| it.follower_mib,
        memory,
    );
    add(
        "API writes in a minute at rest",
        count,
        |it| it.rest.writes as f64,
        Limit::AtMost(0.0),
    );
    let percent = |value| format!("{value:.1}%");
    add(
        "The leader's use of a core at rest",
        percent,
        |it| it.rest.percent_of_core,
        Limit::AtMost(5.0),
    );
    add(
        "Adding a model",
        seconds,
        |it| it.one_model.seconds_to_add,
        Limit::Growth(1.5),
    );
    add(
        "Deleting a model",
        |seconds| format!("{:.0} ms", 1000.0 * seconds),
        |it| it.one_model.seconds_to_delete,
        Limit::Growth(1.5),
    );
    add(
        "Messages to other nodes for both",
        count,
        |it| it.one_model.stray_messages as f64,
        Limit::AtMost(0.0),
    );
    add(
        "After a kill, until the other assigns",
        seconds,
        |it| it.takeover.seconds_to_assign,
        Limit::AtMost(30.0),
    );
    add(
        "Until every daemon is back",
        seconds,
        |it| it.takeover.seconds_to_reconnect,
        Limit::None,
    );
    add(
        "Peak memory of the new leader",
        mib,
        |it| it.takeover.peak_mib,
        memory,
    );
    Report {
        table: Some(table),
        note: "Every model's status was the same after the kill as before, and no daemon lost a model.".into(),
    }
}

#[derive(Clone, Copy)]
enum Limit {
    None,
    AtMost(f64),
    /// At most this many times the figure of the smaller fleet.
    Growth(f64),
}

impl Limit {
    fn target(self, tenth: f64, full: f64) -> Option<Target> {
        let (description, is_met) = match self {
            Self::None => return None,
            Self::AtMost(limit) => (format!("at most {limit}"), full <= limit),
            Self::Growth(ratio) => (format!("at most {ratio} times"), full <= tenth * ratio),
        };
        Some(Target {
            description,
            is_met,
        })
    }
}

fn measure_with_groups(groups: usize) -> Figures {
    let size = Size {
        nodes: 100 * groups,
        groups,
        namespaces: 2 * groups,
        other_pods: 1000 * groups,
    };
    FakeCluster::with(size, run)
}

async fn run(cluster: &FakeCluster) -> Figures {
    let mut leader = cluster.start_control_plane(0, "this replica leads");
    let follower = cluster.start_control_plane(1, "following the leader");
    cluster.observe_daemon_sets().await;
    let daemons = cluster.start_daemons(2);
    wait_until_connected(&daemons).await;

    let models = MODELS_PER_GROUP * cluster.size.groups;
    let started = Instant::now();
    for index in 0..models {
        cluster.create_model(index).await;
    }
    cluster
        .wait_until_all_are_cached(&mut leader, SLOW_POLL)
        .await;
    let seconds_to_fill = started.elapsed().as_secs_f64();
    cluster.wait_for_writes_to_stop().await;

    let rest = rest(cluster, &leader).await;
    let one_model = add_and_delete(cluster, &daemons, models).await;
    Figures {
        seconds_to_fill,
        leader_mib: memory_mib(&leader, "VmHWM"),
        follower_mib: memory_mib(&follower, "VmHWM"),
        takeover: kill_leader(cluster, leader, &follower, &daemons, models + ROUNDS).await,
        rest,
        one_model,
    }
}

fn processor_seconds(process: &Process) -> f64 {
    let threads = fs::read_dir(format!("/proc/{}/task", process.id())).unwrap();
    let nanoseconds = |thread: fs::DirEntry| -> Option<f64> {
        let statistics = fs::read_to_string(thread.path().join("schedstat")).ok()?;
        statistics.split(' ').next()?.parse().ok()
    };
    threads.flatten().filter_map(nanoseconds).sum::<f64>() / 1e9
}

/// Only the kubelets' heartbeats go on.
async fn rest(cluster: &FakeCluster, leader: &Process) -> Rest {
    let writes_before = cluster.lab.writes().len();
    let processor_before = processor_seconds(leader);
    let started = Instant::now();
    let mut heartbeats = tokio::time::interval(HEARTBEAT_INTERVAL / cluster.size.nodes as u32);
    for node in (0..cluster.size.nodes).take_while(|_| started.elapsed() < REST) {
        heartbeats.tick().await;
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let status = json!({ "conditions": fake_objects::node_conditions(&now) });
        cluster
            .patch_status(&format!("/api/v1/nodes/n{node}"), status)
            .await;
    }
    let share = (processor_seconds(leader) - processor_before) / started.elapsed().as_secs_f64();
    Rest {
        percent_of_core: 100.0 * share,
        writes: cluster.lab.writes().len() - writes_before,
    }
}

async fn add_and_delete(
    cluster: &FakeCluster,
    daemons: &[Arc<SimulatedDaemon>],
    first_index: usize,
) -> OneModel {
    let mut adding = Vec::new();
    let mut deleting = Vec::new();
    let mut stray_messages = 0;
    for index in first_index..first_index + ROUNDS {
        let group = cluster.size.group_of(index);
        let (own, others): (Vec<_>, Vec<_>) =
            daemons.iter().partition(|daemon| daemon.group == group);
        let messages_to_others = || others.iter().map(|daemon| daemon.messages()).sum::<u64>();
        let messages_before = messages_to_others();

        let created = Instant::now();
        let path = cluster.create_model(index).await;
        let is_cached = async || cluster.is_cached(&cluster.get(&path).await.unwrap());
        wait_until("the model is cached", QUICK_POLL, is_cached).await;
        adding.push(created.elapsed().as_secs_f64());
        cluster.wait_for_quiet(QUIET_BETWEEN_ROUNDS).await;

        let deleted = Instant::now();
        cluster.delete(&path).await;
        let is_gone = async || {
            own.iter()
                .all(|daemon| daemon.replica_count() == MODELS_PER_GROUP)
        };
        wait_until("the model is gone", Duration::from_millis(1), is_gone).await;
        deleting.push(deleted.elapsed().as_secs_f64());
        cluster.wait_for_quiet(QUIET_BETWEEN_ROUNDS).await;

        stray_messages += messages_to_others() - messages_before;
    }
    OneModel {
        seconds_to_add: median(adding),
        seconds_to_delete: median(deleting),
        stray_messages,
    }
}

async fn kill_leader(
    cluster: &FakeCluster,
    mut leader: Process,
    follower: &Process,
    daemons: &[Arc<SimulatedDaemon>],
    new_index: usize,
) -> Takeover {
    let statuses_before = statuses(cluster.models().await);
    let removals = || daemons.iter().map(|daemon| daemon.removals()).sum::<u64>();
    let removals_before = removals();

    leader.kill();
    let killed = Instant::now();
    let path = cluster.create_model(new_index).await;
    let is_assigned = async || {
        daemons
            .iter()
            .any(|daemon| daemon.replica_count() > MODELS_PER_GROUP)
    };
    wait_until("the new model is assigned", 10 * QUICK_POLL, is_assigned).await;
    let seconds_to_assign = killed.elapsed().as_secs_f64();
    wait_until_connected(daemons).await;
    let seconds_to_reconnect = killed.elapsed().as_secs_f64();
    let is_cached = async || cluster.is_cached(&cluster.get(&path).await.unwrap());
    wait_until("it is cached", 10 * QUICK_POLL, is_cached).await;
    cluster.wait_for_writes_to_stop().await;

    assert_eq!(removals(), removals_before, "a daemon has lost a model");
    let mut models = cluster.models().await;
    models.retain(|model| model["metadata"]["name"] != format!("m{new_index}"));
    assert!(
        statuses(models) == statuses_before,
        "a model's status has changed"
    );
    Takeover {
        seconds_to_assign,
        seconds_to_reconnect,
        peak_mib: memory_mib(follower, "VmHWM"),
    }
}
