//! Measures a node at a usual size and at ten times that, with and without a disk budget.

use std::time::{Duration, Instant};

use modelcache_proto::v1::{
    AssignModelRequest, LookupRequest, ModelSpec, UnassignModelRequest,
    control_plane_client::ControlPlaneClient, node_cache_client::NodeCacheClient,
};
use tempfile::TempDir;

use crate::{
    daemon::channel_to,
    harness::{registry::tar, *},
    median, memory_mib,
    report::{Report, Table, Target},
};

const RUNS: usize = 3;
/// Ten times the work should take at most this many times as long.
const MAX_GROWTH: f64 = 12.0;
const AMPLE_BUDGET: [&str; 5] = ["--evict", "--limit", "8Gi", "--per-namespace-limit", "6Gi"];
const USUAL_MODELS: usize = 100;
/// A little more than one of those models takes with its bookkeeping.
const ROOM_PER_MODEL: usize = 72 << 10;

struct Run {
    seconds: f64,
    peak_mib: f64,
}

struct Job {
    name: &'static str,
    usual_size: usize,
    /// Puts that much at the origin, and returns the models to assign.
    prepare: fn(&Sandbox, usize) -> Vec<ModelSpec>,
}

const JOBS: [Job; 4] = [
    Job {
        name: "Models of four files",
        usual_size: USUAL_MODELS,
        prepare: models,
    },
    Job {
        name: "Files in a model",
        usual_size: 2000,
        prepare: files,
    },
    Job {
        name: "Entries in a tar",
        usual_size: 2000,
        prepare: entries,
    },
    Job {
        name: "Listed names, with 512 patterns",
        usual_size: 10_000,
        prepare: filtered_names,
    },
];

pub fn measure() -> Report {
    let mut table = Table::new(&[
        "Work",
        "Usual size",
        "Budget",
        "Time",
        "At ten times",
        "Ratio",
        "Peak memory",
    ]);
    for job in JOBS {
        let sandboxes = [1, 10].map(|factor| {
            let sandbox = Sandbox::new();
            let specs = (job.prepare)(&sandbox, factor * job.usual_size);
            (sandbox, specs)
        });
        for (budget, flags) in [("None", &[][..]), ("Ample", &AMPLE_BUDGET)] {
            let runs = sandboxes
                .each_ref()
                .map(|(sandbox, specs)| median_run(|| fill(sandbox, specs, flags)));
            add_row(&mut table, job.name, job.usual_size, budget, runs);
        }
    }
    let runs = [1, 10].map(|factor| {
        let sandbox = Sandbox::new();
        let specs = models(&sandbox, 2 * factor * USUAL_MODELS);
        median_run(|| replace(&sandbox, &specs))
    });
    let name = "Models that replace as many others";
    add_row(&mut table, name, USUAL_MODELS, "Used up", runs);
    Report {
        table: Some(table),
        note: "The memory is that at ten times the size.".into(),
    }
}

fn add_row(table: &mut Table, name: &str, size: usize, budget: &str, [usual, tenfold]: [Run; 2]) {
    let cells = vec![
        name.into(),
        size.to_string(),
        budget.into(),
        format!("{:.2} s", usual.seconds),
        format!("{:.2} s", tenfold.seconds),
        format!("{:.1}", tenfold.seconds / usual.seconds),
        format!("{:.0} MiB", tenfold.peak_mib),
    ];
    let target = Target {
        description: format!("at most {MAX_GROWTH}"),
        is_met: tenfold.seconds <= usual.seconds * MAX_GROWTH,
    };
    table.add_row(cells, Some(target));
}

fn median_run(run: impl Fn() -> Run) -> Run {
    let runs: Vec<_> = (0..RUNS).map(|_| run()).collect();
    Run {
        seconds: median(runs.iter().map(|run| run.seconds)),
        peak_mib: median(runs.iter().map(|run| run.peak_mib)),
    }
}

/// Caches the models in an empty cache.
#[tokio::main(flavor = "current_thread")]
async fn fill(sandbox: &Sandbox, specs: &[ModelSpec], flags: &[&str]) -> Run {
    let cache = tempfile::tempdir().unwrap();
    cache_all(&serve(sandbox, &cache, flags), "m", specs).await
}

/// Caches the second half of the models, in a cache that the unassigned first half fills.
#[tokio::main(flavor = "current_thread")]
async fn replace(sandbox: &Sandbox, specs: &[ModelSpec]) -> Run {
    let (old, new) = specs.split_at(specs.len() / 2);
    let cache = tempfile::tempdir().unwrap();
    let limit = (old.len() * ROOM_PER_MODEL).to_string();
    // The files are about 30% of what a model takes. So the namespace's limit holds the assigned
    // models, but not the unassigned ones too.
    let flags = ["--evict", "--limit", &limit, "--per-namespace-limit", "35%"];
    let server = serve(sandbox, &cache, &flags);
    cache_all(&server, "old", old).await;
    let mut admin = ControlPlaneClient::new(channel_to(&server));
    for index in 0..old.len() {
        let request = UnassignModelRequest {
            name: format!("old{index}"),
            ..Default::default()
        };
        admin.unassign_model(request).await.unwrap();
    }

    let run = cache_all(&server, "new", new).await;
    let evictions = server.metric("modelcache_evictions_total") as usize;
    assert!(evictions >= old.len() * 3 / 4, "the cache was not full");
    run
}

fn serve<'a>(sandbox: &'a Sandbox, cache: &TempDir, flags: &[&str]) -> Server<'a> {
    let command = ["serve", "--cache-dir", cache.path().to_str().unwrap()];
    sandbox.server(&[&command, flags].concat())
}

/// Assigns the models under names that begin with `prefix`, and waits until each is a hit.
async fn cache_all(server: &Server<'_>, prefix: &str, specs: &[ModelSpec]) -> Run {
    let mut admin = ControlPlaneClient::new(channel_to(server));
    let mut node = NodeCacheClient::new(channel_to(server));

    let started = Instant::now();
    for (index, spec) in specs.iter().enumerate() {
        let request = AssignModelRequest {
            name: format!("{prefix}{index}"),
            spec: Some(spec.clone()),
            ..Default::default()
        };
        admin.assign_model(request).await.unwrap();
    }
    for index in 0..specs.len() {
        let request = LookupRequest {
            name: format!("{prefix}{index}"),
            ..Default::default()
        };
        while !node.lookup(request.clone()).await.unwrap().into_inner().hit {
            assert!(
                started.elapsed().as_secs() < 600,
                "{}",
                server.process.stderr()
            );
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
    Run {
        seconds: started.elapsed().as_secs_f64(),
        peak_mib: memory_mib(&server.process, "VmHWM"),
    }
}

fn spec(source: &str) -> ModelSpec {
    ModelSpec {
        source: source.into(),
        node_groups: vec!["default".into()],
        ..Default::default()
    }
}

/// Small files that all differ, a hundred in each folder.
fn small_files(count: usize) -> Vec<(String, String)> {
    let file = |index| {
        (
            format!("part-{}/file-{index}.json", index / 100),
            format!("{index:0100}"),
        )
    };
    (0..count).map(file).collect()
}

fn models(sandbox: &Sandbox, count: usize) -> Vec<ModelSpec> {
    let model = |index| {
        let repo = format!("o/m{index}");
        sandbox.model(&repo, 20_000 + index);
        spec(&repo)
    };
    (0..count).map(model).collect()
}

fn files(sandbox: &Sandbox, count: usize) -> Vec<ModelSpec> {
    let files: Vec<_> = small_files(count)
        .into_iter()
        .map(|(name, text)| (name, Content::new(text)))
        .collect();
    let files: Vec<_> = files
        .iter()
        .map(|(name, content)| (name.as_str(), content))
        .collect();
    sandbox.origin.push("o/m", "main", &files);
    vec![spec("o/m")]
}

fn entries(sandbox: &Sandbox, count: usize) -> Vec<ModelSpec> {
    let files = small_files(count);
    let entries: Vec<_> = files
        .iter()
        .map(|(name, text)| (tar::EntryType::Regular, name.as_str(), text.as_bytes()))
        .collect();
    let url = sandbox.origin.put("m.tar", &Content::new(tar(&entries)));
    vec![ModelSpec {
        unpack: true,
        ..spec(&url)
    }]
}

/// The patterns select the same 256 files at any size.
fn filtered_names(sandbox: &Sandbox, count: usize) -> Vec<ModelSpec> {
    let patterns = |form: fn(usize) -> String| (0..256).map(form).collect();
    vec![ModelSpec {
        include: patterns(|index| format!("*/file-{index}.*")),
        exclude: patterns(|index| format!("*checkpoint-{index}*")),
        ..files(sandbox, count).remove(0)
    }]
}
