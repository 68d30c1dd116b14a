//! One daemon with a thousand models.

use std::time::{Duration, Instant};

use modelcache_proto::v1::{
    AssignModelRequest, LookupRequest, ModelSpec, control_plane_client::ControlPlaneClient,
    node_cache_client::NodeCacheClient,
};
use modelcache_transport::{Channel, Remote};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::{harness::*, median, memory_mib, table::Table};

const MODELS: usize = 1000;
const FEW_MODELS: usize = 20;
const CALLS: usize = 3000;

fn channel(server: &Server) -> Channel {
    Remote::new("the server", &server.address, Default::default())
        .unwrap()
        .channel()
}

async fn is_hit(channel: &Channel, index: usize) -> bool {
    let question = LookupRequest {
        name: format!("m{}", index % MODELS),
        ..Default::default()
    };
    NodeCacheClient::new(channel.clone())
        .lookup(question)
        .await
        .unwrap()
        .into_inner()
        .hit
}

/// Of a lookup, and of a health check. They take turns on one connection.
async fn latencies(channel: &Channel) -> [f64; 2] {
    let mut samples = [Vec::new(), Vec::new()];
    for index in 0..CALLS {
        let started = Instant::now();
        assert!(is_hit(channel, index).await);
        samples[0].push(started.elapsed());
        let started = Instant::now();
        HealthClient::new(channel.clone())
            .check(HealthCheckRequest::default())
            .await
            .unwrap();
        samples[1].push(started.elapsed());
    }
    samples.map(|mut it| it.select_nth_unstable(CALLS / 2).1.as_secs_f64())
}

/// Within a minute, unused connections have closed and their memory has gone back.
async fn idle_memory(daemon: &Server<'_>) -> f64 {
    tokio::time::sleep(Duration::from_secs(60)).await;
    memory_mib(&daemon.process, "VmRSS")
}

#[tokio::main(flavor = "current_thread")]
pub async fn measure() -> String {
    let sandbox = Sandbox::new();
    let mut table = Table::new("A daemon with 1,000 models");
    let control_plane = sandbox.control_plane();
    let mut daemon = sandbox.daemon(&control_plane, "n", "g");
    let mut admin = ControlPlaneClient::new(channel(&control_plane));
    let mut assign = async |name: String| {
        let spec = ModelSpec {
            source: format!("o/{name}"),
            node_groups: vec!["g".into()],
            ..Default::default()
        };
        admin
            .assign_model(AssignModelRequest {
                name,
                spec: Some(spec),
                ..Default::default()
            })
            .await
            .unwrap();
    };
    let mut fill = async |models: std::ops::Range<usize>| {
        for index in models.clone() {
            sandbox.model(
                &format!("o/m{index}"),
                if index == 0 {
                    512 * MIB
                } else {
                    200_000 + index
                },
            );
            assign(format!("m{index}")).await;
        }
        eventually("all are ready", || {
            daemon.metric(r#"modelcache_copies{state="Ready"}"#) == models.end as u64
        });
    };
    fill(0..FEW_MODELS).await;
    let idle_with_few = idle_memory(&daemon).await;
    fill(FEW_MODELS..MODELS).await;
    table.at_most(
        "`Lookup`",
        "the health check",
        latencies(&channel(&daemon)).await,
        2.0,
    );

    let mut starts = Vec::new();
    for _ in 0..5 {
        daemon.process.terminate();
        let started = Instant::now();
        daemon.start_again();
        assert!(is_hit(&channel(&daemon), MODELS - 1).await);
        starts.push(started.elapsed().as_secs_f64());
    }
    daemon.process.logged("connected to");
    let idle = idle_memory(&daemon).await;

    let large = Content::zeros_on_disk(10 << 10, sandbox.path("large").as_ref());
    sandbox.origin.push("o/large", "main", &[("large", &large)]);
    assign("large".into()).await;
    eventually("it is under way", || {
        sandbox.origin.bytes_sent_of("large") > 0
    });
    table.at_most(
        "`Lookup` during a download",
        "the health check",
        latencies(&channel(&daemon)).await,
        2.0,
    );
    assert!(
        sandbox.origin.bytes_sent_of("large") < large.size(),
        "the download ended too soon"
    );
    table.under(
        "A restart",
        "time to the first hit",
        (median(starts), "s"),
        1.0,
    );
    table.under(
        "Idle after the restart",
        "resident memory",
        (idle, "MiB"),
        30.0,
    );
    table.under(
        "Idle after fetching its first 20",
        "resident memory",
        (idle_with_few, "MiB"),
        30.0,
    );
    format!("{table}\nEach model has four files, and the first has 512 MiB.")
}
