//! The part `far`: downloads from a simulated cloud store.
//!
//! A real store takes 100 ms to the first byte and gives 80 MB/s to a connection, and a GPU node
//! has at least 25 Gbit/s. All three are slowed ten times here, so that two cores act as twenty.

use std::{path::Path, time::Duration};

use crate::{
    download::{ModelFile, Summary, Tool, Workload, python_package_version, scratch_folder},
    harness::{Content, Fault, TestOrigin},
    network::origin_behind_link,
    report::{Report, Table, Target, Times},
    version,
};

pub const LINK_BYTES_PER_SECOND: u64 = 312_000_000;
const LATENCY: Duration = Duration::from_secs(1);
const CONNECTION_BYTES_PER_SECOND: u64 = 8_000_000;
const SHARDS: u64 = 6;
const SHARD_MIB: u64 = 2048;
const ONE_FILE_MIB: u64 = 8192;
/// The link sets every time here, so runs differ by about one percent.
const ROUNDS: usize = 1;
const MEMORY_LIMIT_MIB: f64 = 256.0;

/// Starts an origin with the slowed latency, connections and link.
pub fn far_origin() -> TestOrigin {
    let origin = origin_behind_link(LINK_BYTES_PER_SECOND);
    origin.behave(|behavior| {
        behavior.delay = LATENCY;
        behavior.bytes_per_second_per_connection = Some(CONNECTION_BYTES_PER_SECOND);
    });
    origin
}

/// Files with different bytes, which share one file of noise at `path` to save memory.
pub fn overlapping_files(count: u64, mebibytes: u64, path: &Path) -> Vec<ModelFile> {
    let noise = Content::noise_on_disk(0, mebibytes + count, path);
    let file = |index: u64| ModelFile {
        name: format!("part-{index}.safetensors"),
        content: noise.part(index << 20, mebibytes << 20),
    };
    (0..count).map(file).collect()
}

fn far_workload(scratch: &Path, count: u64, mebibytes: u64) -> Workload {
    let files = overlapping_files(count, mebibytes, &scratch.join("noise"));
    let mut workload = Workload::on(far_origin(), scratch, files);
    workload.is_far = true;
    workload
}

pub fn measure() -> Report {
    let mut table = Table::comparison("From the far origin");
    let peak_mib = measure_shards(&mut table).max(measure_one_file(&mut table));
    table.add_figure(
        "Any of these",
        "peak memory",
        peak_mib,
        "MiB",
        MEMORY_LIMIT_MIB,
    );

    // The version of s5cmd is written out here, because this build of s5cmd does not report it.
    let note = format!(
        "With aria2c {}, hf_transfer {}, s5cmd 2.3 and awscrt {}.",
        version("aria2c", &["--version"]),
        python_package_version("hf-transfer-python", "hf_transfer"),
        python_package_version("kserve-python", "awscrt"),
    );
    Report {
        table: Some(table),
        note,
    }
}

/// Returns modelcache's peak memory.
fn measure_shards(table: &mut Table) -> f64 {
    let scratch = scratch_folder();
    let mut workload = far_workload(scratch.path(), SHARDS, SHARD_MIB);

    let work = "Six shards, 12 GiB, from a Hub";
    let [from_hub, hf_transfer] = workload.compare([Tool::Modelcache, Tool::HfTransfer], ROUNDS);
    add_link_use(table, work, &workload, &from_hub, 85.0);
    table.add_speed_ratio(work, "hf_transfer", from_hub.against(&hf_transfer), 1.0);

    // aria2c runs here, since it loses most of its connections at the Hub's redirects.
    workload.use_bucket();
    let work = "The same from a bucket";
    let tools = [
        Tool::Modelcache,
        Tool::Aria2,
        Tool::Aria2Unverified,
        Tool::S5cmd,
        Tool::AwsCrt,
    ];
    let [from_bucket, others @ ..] = workload.compare(tools, ROUNDS);
    add_link_use(table, work, &workload, &from_bucket, 85.0);
    let names = ["aria2c", "aria2c, unverified", "s5cmd", "the AWS CRT"];
    for (name, other) in names.into_iter().zip(&others) {
        table.add_speed_ratio(work, name, from_bucket.against(other), 1.0);
    }
    from_hub.peak_memory_mib.max(from_bucket.peak_memory_mib)
}

/// Returns modelcache's peak memory.
fn measure_one_file(table: &mut Table) -> f64 {
    let scratch = scratch_folder();
    let workload = far_workload(scratch.path(), 1, ONE_FILE_MIB);
    let [even] = workload.compare([Tool::Modelcache], ROUNDS);
    // Unslowed, this part of the link is 1.5 GB/s, which is about what one core hashes.
    add_link_use(table, "One file, 8 GiB", &workload, &even, 48.0);

    let mut peak_mib = even.peak_memory_mib;
    for (work, fault) in [
        (
            "2% of bodies ten times as slow",
            Fault::Trickle(CONNECTION_BYTES_PER_SECOND / 10),
        ),
        ("2% of answers 80 s late", Fault::Late(80 * LATENCY)),
    ] {
        workload.origin.clear_faults();
        workload
            .origin
            .inject(fault.on("part-0").after(25).every(50));
        let [uneven] = workload.compare([Tool::Modelcache], ROUNDS);
        table.add_time_ratio(work, "an even origin", uneven.against(&even), 1.3);
        peak_mib = peak_mib.max(uneven.peak_memory_mib);
    }
    peak_mib
}

fn add_link_use(
    table: &mut Table,
    work: &str,
    workload: &Workload,
    ours: &Summary,
    min_percent: f64,
) {
    let times = Times {
        ours: ours.seconds,
        other: workload.bytes() as f64 / LINK_BYTES_PER_SECOND as f64,
    };
    let percent = 100.0 * times.other / times.ours;
    let target = Target {
        description: format!("at least {min_percent}%"),
        is_met: percent >= min_percent,
    };
    table.add_times(
        work,
        "use of the link",
        times,
        format!("{percent:.0}%"),
        target,
    );
}
