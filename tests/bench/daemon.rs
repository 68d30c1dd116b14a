//! Measures the lookups, restart time and idle memory of one daemon that has a thousand models.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use modelcache_proto::v1::{
    AssignModelRequest, LookupRequest, ModelSpec, control_plane_client::ControlPlaneClient,
    node_cache_client::NodeCacheClient,
};
use modelcache_transport::{Channel, Remote};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::{
    harness::*,
    median, memory_mib,
    report::{Report, Table, Times},
};

const MODELS: usize = 1000;
/// The number of models that the daemon has when its memory is first read.
const FEW_MODELS: usize = 20;
/// The number of calls of which a latency is the median.
const CALLS: usize = 3000;
const RESTARTS: usize = 5;
/// The target for the memory of an idle daemon.
const IDLE_MEMORY_LIMIT_MIB: f64 = 30.0;

#[tokio::main(flavor = "current_thread")]
pub async fn measure() -> Report {
    let sandbox = Sandbox::new();
    let control_plane = sandbox.control_plane();
    let mut daemon = sandbox.daemon(&control_plane, "n", "g");
    let mut admin = ControlPlaneClient::new(channel_to(&control_plane));

    add_models(&sandbox, &mut admin, &daemon, 0..FEW_MODELS).await;
    let mib_with_few_models = idle_memory_mib(&daemon).await;

    add_models(&sandbox, &mut admin, &daemon, FEW_MODELS..MODELS).await;
    let idle_latencies = latencies(&daemon).await;

    let mut restart_seconds = Vec::new();
    for _ in 0..RESTARTS {
        restart_seconds.push(time_restart(&mut daemon).await);
    }
    daemon.process.logged("connected to");
    let mib_after_restart = idle_memory_mib(&daemon).await;

    let busy_latencies = latencies_during_download(&sandbox, &mut admin, &daemon).await;

    let mut table = Table::comparison("A daemon with 1,000 models");
    table.add_time_ratio("`Lookup`", "the health check", idle_latencies, 2.0);
    table.add_time_ratio(
        "`Lookup` during a download",
        "the health check",
        busy_latencies,
        2.0,
    );
    table.add_figure(
        "A restart",
        "time to the first hit",
        median(restart_seconds),
        "s",
        1.0,
    );
    table.add_figure(
        "Idle after the restart",
        "resident memory",
        mib_after_restart,
        "MiB",
        IDLE_MEMORY_LIMIT_MIB,
    );
    table.add_figure(
        "Idle after fetching its first 20",
        "resident memory",
        mib_with_few_models,
        "MiB",
        IDLE_MEMORY_LIMIT_MIB,
    );
    Report {
        table: Some(table),
        note: "Each model has four files, and the first has 512 MiB.".into(),
    }
}

pub fn channel_to(server: &Server) -> Channel {
    let remote = Remote::new("the server", &server.address, Default::default()).unwrap();
    remote.channel()
}

/// Pushes and assigns the model `m<index>` for each index, and waits until the daemon has them all.
async fn add_models(
    sandbox: &Sandbox,
    admin: &mut ControlPlaneClient<Channel>,
    daemon: &Server<'_>,
    indexes: Range<usize>,
) {
    let total_models = indexes.end as u64;
    for index in indexes {
        // The size seeds the weights, so each model gets different bytes.
        let weight_bytes = if index == 0 {
            512 * MIB
        } else {
            200_000 + index
        };
        sandbox.model(&format!("o/m{index}"), weight_bytes);
        assign(admin, format!("m{index}")).await;
    }

    eventually("all are ready", || {
        daemon.metric(r#"modelcache_copies{state="Ready"}"#) == total_models
    });
}

/// Assigns the repository `o/<name>` to the daemon's group.
pub async fn assign(admin: &mut ControlPlaneClient<Channel>, name: String) {
    let spec = ModelSpec {
        source: format!("o/{name}"),
        node_groups: vec!["g".into()],
        ..Default::default()
    };
    let request = AssignModelRequest {
        name,
        spec: Some(spec),
        ..Default::default()
    };
    admin.assign_model(request).await.unwrap();
}

/// Waits for a minute, and then reads the daemon's resident memory. By then, unused connections
/// have closed and their memory has been released.
async fn idle_memory_mib(daemon: &Server<'_>) -> f64 {
    tokio::time::sleep(Duration::from_secs(60)).await;
    memory_mib(&daemon.process, "VmRSS")
}

/// Restarts the daemon, and returns the seconds from the start of the process to the first hit.
async fn time_restart(daemon: &mut Server<'_>) -> f64 {
    daemon.process.terminate();

    let started = Instant::now();
    daemon.start_again();
    let channel = channel_to(daemon);
    assert!(is_hit(&channel, MODELS - 1).await);
    started.elapsed().as_secs_f64()
}

/// Measures [`latencies`] while the daemon downloads 10 GiB.
async fn latencies_during_download(
    sandbox: &Sandbox,
    admin: &mut ControlPlaneClient<Channel>,
    daemon: &Server<'_>,
) -> Times {
    let large = Content::zeros_on_disk(10 * 1024, sandbox.path("large").as_ref());
    sandbox.origin.push("o/large", "main", &[("large", &large)]);
    assign(admin, "large".into()).await;
    eventually("it is under way", || {
        sandbox.origin.bytes_sent_of("large") > 0
    });

    let times = latencies(daemon).await;
    assert!(
        sandbox.origin.bytes_sent_of("large") < large.size(),
        "the download ended too soon"
    );
    times
}

/// Returns the median latency of a lookup, compared with that of a health check. The two calls
/// alternate on one connection.
async fn latencies(daemon: &Server<'_>) -> Times {
    let channel = channel_to(daemon);
    let mut lookups = Vec::new();
    let mut health_checks = Vec::new();

    for index in 0..CALLS {
        let started = Instant::now();
        assert!(is_hit(&channel, index % MODELS).await);
        lookups.push(started.elapsed());

        let started = Instant::now();
        HealthClient::new(channel.clone())
            .check(HealthCheckRequest::default())
            .await
            .unwrap();
        health_checks.push(started.elapsed());
    }

    Times {
        ours: median_seconds(lookups),
        other: median_seconds(health_checks),
    }
}

/// Unlike [`median`], this does not print the samples, of which there are thousands.
fn median_seconds(mut samples: Vec<Duration>) -> f64 {
    samples.sort_unstable();
    samples[samples.len() / 2].as_secs_f64()
}

/// Looks up the model `m<index>`.
async fn is_hit(channel: &Channel, index: usize) -> bool {
    let request = LookupRequest {
        name: format!("m{index}"),
        ..Default::default()
    };
    let mut client = NodeCacheClient::new(channel.clone());
    let response = client.lookup(request).await.unwrap();
    response.into_inner().hit
}
