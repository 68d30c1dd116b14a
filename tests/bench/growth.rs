//! Measures a node at a usual size and at ten times that, with and without a disk budget.

use std::time::{Duration, Instant};

use modelcache_proto::v1::{
    AssignModelRequest, LookupRequest, ModelSpec, control_plane_client::ControlPlaneClient,
    node_cache_client::NodeCacheClient,
};

use crate::{
    daemon::channel_to,
    harness::{registry::tar, *},
    median, memory_mib,
    report::{Report, Table, Target},
};

const RUNS: usize = 3;
/// Ten times the work should take at most this many times as long.
const MAX_GROWTH: f64 = 12.0;
const BUDGET: [&str; 5] = ["--evict", "--limit", "8Gi", "--per-namespace-limit", "6Gi"];

struct Job {
    name: &'static str,
    usual_size: usize,
    /// Puts that much at the origin, and returns the models to assign.
    prepare: fn(&Sandbox, usize) -> Vec<ModelSpec>,
}

const JOBS: [Job; 4] = [
    Job {
        name: "Models of four files",
        usual_size: 100,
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
        for (label, flags) in [("None", &[][..]), ("Set", &BUDGET)] {
            let [(usual, _), (tenfold, peak_mib)] = sandboxes.each_ref().map(|(sandbox, specs)| {
                let (seconds, mib): (Vec<_>, Vec<_>) =
                    (0..RUNS).map(|_| cache_all(sandbox, specs, flags)).unzip();
                (median(seconds), median(mib))
            });
            let cells = vec![
                job.name.into(),
                job.usual_size.to_string(),
                label.into(),
                format!("{usual:.2} s"),
                format!("{tenfold:.2} s"),
                format!("{:.1}", tenfold / usual),
                format!("{peak_mib:.0} MiB"),
            ];
            let target = Target {
                description: format!("at most {MAX_GROWTH}"),
                is_met: tenfold <= usual * MAX_GROWTH,
            };
            table.add_row(cells, Some(target));
        }
    }
    Report {
        table: Some(table),
        note: "The memory is that at ten times the size.".into(),
    }
}

/// Starts `serve` on an empty cache. Returns the seconds until every model is a hit, and the peak
/// memory.
#[tokio::main(flavor = "current_thread")]
async fn cache_all(sandbox: &Sandbox, specs: &[ModelSpec], flags: &[&str]) -> (f64, f64) {
    let cache = tempfile::tempdir().unwrap();
    let serve = sandbox.server(
        &[
            &["serve", "--cache-dir", cache.path().to_str().unwrap()],
            flags,
        ]
        .concat(),
    );
    let mut admin = ControlPlaneClient::new(channel_to(&serve));
    let mut node = NodeCacheClient::new(channel_to(&serve));

    let started = Instant::now();
    for (index, spec) in specs.iter().enumerate() {
        let request = AssignModelRequest {
            name: format!("m{index}"),
            spec: Some(spec.clone()),
            ..Default::default()
        };
        admin.assign_model(request).await.unwrap();
    }
    for index in 0..specs.len() {
        let request = LookupRequest {
            name: format!("m{index}"),
            ..Default::default()
        };
        while !node.lookup(request.clone()).await.unwrap().into_inner().hit {
            assert!(
                started.elapsed().as_secs() < 600,
                "{}",
                serve.process.stderr()
            );
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
    (
        started.elapsed().as_secs_f64(),
        memory_mib(&serve.process, "VmHWM"),
    )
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
