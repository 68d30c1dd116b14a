//! Compares `modelcache pull` with other downloaders. This module has the parts `pull`, `minio`,
//! `checksums` and `shapes`.

use std::{
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use crc_fast::CrcAlgorithm;

use crate::{
    download::{DISK, ModelFile, REPO, Tool, Workload, python_package_version, scratch_folder},
    harness::{BINARY, Content, Sandbox},
    median,
    report::{Report, Table, Times},
    version,
};

/// The target for the peak memory of a pull.
const MEMORY_LIMIT_MIB: f64 = 256.0;

/// The part `pull`: downloads from the test origin over loopback.
pub fn measure() -> Report {
    let mut table = Table::comparison("2 GiB");
    compare_from_hub(&mut table, "one file", 1);
    compare_from_hub(&mut table, "four files", 4);

    let note = format!(
        "With curl {}, hf_transfer {}, hf {}, kserve-storage {} and aria2c {}.",
        version("curl", &["-V"]),
        python_package_version("hf-transfer-python", "hf_transfer"),
        version("hf", &["version"]),
        python_package_version("kserve-python", "kserve-storage"),
        version("aria2c", &["--version"])
    );
    Report {
        table: Some(table),
        note,
    }
}

fn compare_from_hub(table: &mut Table, work: &str, file_count: u64) {
    let scratch = scratch_folder();
    let workload = Workload::new(scratch.path(), file_count);

    let tools = [
        Tool::Modelcache,
        Tool::Curl,
        Tool::HfTransfer,
        Tool::Hf,
        Tool::Kserve,
        Tool::Aria2,
    ];
    let [ours, curl, hf_transfer, hf, kserve, aria2] = workload.compare(tools, 5);
    let against = |other: f64| Times {
        ours: ours.seconds,
        other,
    };
    table.add_time_ratio(work, "curl", against(curl.seconds), 1.1);
    table.add_speed_ratio(work, "hf_transfer", against(hf_transfer.seconds), 1.0);
    table.add_speed_ratio(work, "hf", against(hf.seconds), 3.0);
    table.add_speed_ratio(work, "kserve-storage", against(kserve.seconds), 3.0);
    table.add_speed_ratio(work, "aria2c", against(aria2.seconds), 2.5);

    table.add_figure(
        work,
        "peak memory",
        ours.peak_memory_mib,
        "MiB",
        MEMORY_LIMIT_MIB,
    );
}

/// The part `minio`: downloads from an S3 bucket.
pub fn measure_from_minio() -> Report {
    let mut table = Table::comparison("2 GiB from MinIO");
    compare_from_minio(&mut table, "one file", 1);
    compare_from_minio(&mut table, "four files", 4);

    // The version of s5cmd is written out here, because this build of s5cmd does not report it.
    let note = format!(
        "With s5cmd 2.3 and kserve-storage {}.",
        python_package_version("kserve-python", "kserve-storage")
    );
    Report {
        table: Some(table),
        note,
    }
}

fn compare_from_minio(table: &mut Table, work: &str, file_count: u64) {
    let scratch = scratch_folder();
    let sandbox = Sandbox::new();
    let mut workload = Workload::new(scratch.path(), file_count);

    let minio = sandbox.site().minio(&[("MINIO_API_ODIRECT", "off")]);
    for file in &workload.files {
        let key = format!("m/{}", file.name);
        minio.upload_as(Some("sha256"), &[(key.as_str(), &file.content)]);
    }

    let mut variables = minio.variables.clone();
    variables.push(("S3_ENDPOINT_URL", minio.url.clone()));
    variables.push(("AWS_REGION", "us-east-1".into()));
    workload.variables = variables;
    workload.source = minio.uri("m");

    let [ours, s5cmd, kserve] = workload.compare([Tool::Modelcache, Tool::S5cmd, Tool::Kserve], 5);
    let against = |other: f64| Times {
        ours: ours.seconds,
        other,
    };
    table.add_time_ratio(work, "s5cmd", against(s5cmd.seconds), 1.2);
    table.add_speed_ratio(work, "kserve-storage", against(kserve.seconds), 2.0);
}

/// Pulls of one file, for which the origin states one kind of checksum, or none.
struct ChecksumCase {
    /// The header that states the checksum. This is empty if the origin states none.
    headers: Vec<(&'static str, String)>,
    /// The time of each pull so far.
    seconds: Vec<f64>,
}

impl ChecksumCase {
    fn without_checksum() -> Self {
        Self {
            headers: Vec::new(),
            seconds: Vec::new(),
        }
    }

    fn with_checksum(header: &'static str, checksum: String) -> Self {
        Self {
            headers: vec![(header, checksum)],
            seconds: Vec::new(),
        }
    }

    /// Times one pull, and checks that modelcache used the checksum if the origin stated one.
    fn pull(&mut self, workload: &Workload) {
        workload
            .origin
            .behave(|behavior| behavior.headers.clone_from(&self.headers));
        let run = workload.run(Tool::Modelcache);

        let was_checked = run.stderr.contains("files checked");
        assert_eq!(was_checked, !self.headers.is_empty(), "{}", run.stderr);
        self.seconds.push(run.seconds);
    }

    /// Returns the median times of this case and of `other`.
    fn against(&self, other: &Self) -> Times {
        Times {
            ours: median(self.seconds.iter().copied()),
            other: median(other.seconds.iter().copied()),
        }
    }
}

/// The part `checksums`: pulls the same URL with and without a header that states its checksum.
pub fn measure_checksums() -> Report {
    let scratch = scratch_folder();
    let mut workload = Workload::new(scratch.path(), 1);
    let file = &workload.files[0];
    let path = scratch.path().join(&file.name).display().to_string();
    workload.source = workload.origin.put(&file.name, &file.content);

    let mut md5 = ChecksumCase::with_checksum("x-checksum-md5", md5_hex(&path));
    let mut crc64 = ChecksumCase::with_checksum(
        "x-amz-checksum-crc64nvme",
        crc_hex(&path, CrcAlgorithm::Crc64Nvme, 16),
    );
    let mut crc32 = ChecksumCase::with_checksum(
        "x-amz-checksum-crc32",
        crc_hex(&path, CrcAlgorithm::Crc32IsoHdlc, 8),
    );
    let mut crc32c = ChecksumCase::with_checksum(
        "x-amz-checksum-crc32c",
        crc_hex(&path, CrcAlgorithm::Crc32Iscsi, 8),
    );
    let mut plain = ChecksumCase::without_checksum();

    for _ in 0..15 {
        for case in [&mut plain, &mut crc64, &mut crc32, &mut crc32c, &mut md5] {
            case.pull(&workload);
        }
    }

    let mut table = Table::comparison("2 GiB");
    table.add_time_ratio("with CRC64NVME", "no checksum", crc64.against(&plain), 1.05);
    table.add_time_ratio("with CRC32", "no checksum", crc32.against(&plain), 1.05);
    table.add_time_ratio("with CRC32C", "no checksum", crc32c.against(&plain), 1.05);

    let md5_times = md5.against(&plain);
    let md5_ratio = md5_times.ours / md5_times.other;
    Report {
        table: Some(table),
        note: format!("With MD5, it takes {md5_ratio:.2} times as long."),
    }
}

/// Returns a file's CRC, as this many hex digits.
fn crc_hex(path: &str, algorithm: CrcAlgorithm, digits: usize) -> String {
    let crc = crc_fast::checksum_file(algorithm, path, None).unwrap();
    format!("{crc:0digits$x}")
}

fn md5_hex(path: &str) -> String {
    let output = Command::new("md5sum").arg(path).output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    printed[..32].to_owned()
}

/// The part `shapes`: a pull to a disk, `verify`, one very large file, and many small files.
pub fn measure_other_shapes() -> Report {
    let mut table = Table::comparison("Work");
    let scratch = scratch_folder();
    let disk = tempfile::tempdir_in(DISK).unwrap();

    let mut workload = Workload::new(scratch.path(), 1);
    workload.output = disk.path().join("output");
    let [ours, dd] = workload.compare([Tool::Modelcache, Tool::Dd], 5);
    let times = Times {
        ours: ours.seconds,
        other: dd.seconds,
    };
    table.add_time_ratio("2 GiB to the disk", "`dd conv=fsync`", times, 1.15);

    let times = time_verify_and_openssl(&workload);
    table.add_speed_ratio("`verify` of 2 GiB", "`openssl dgst -sha256`", times, 3.5);

    let peak_mib = peak_memory_for_large_file(scratch.path(), disk.path());
    table.add_figure(
        "20 GiB to the disk",
        "peak memory",
        peak_mib,
        "MiB",
        MEMORY_LIMIT_MIB,
    );

    let times = time_small_files(scratch.path());
    table.add_speed_ratio("5,000 files of 4 KiB", "hf", times, 3.0);

    Report {
        table: Some(table),
        note: format!("With OpenSSL {}.", version("openssl", &["version"])),
    }
}

/// Pulls a model of one file, and then times `modelcache verify` and OpenSSL on that file.
fn time_verify_and_openssl(workload: &Workload) -> Times {
    let mut sandbox = Sandbox::new();
    sandbox.set("HF_ENDPOINT", &workload.origin.endpoint());
    let folder = sandbox.pull(REPO);
    let path = folder.join(&workload.files[0].name).display().to_string();

    let mut verify_seconds = Vec::new();
    let mut openssl_seconds = Vec::new();
    for _ in 0..5 {
        let verify_args = ["verify", "--cache-dir", ".cache/modelcache"];
        verify_seconds.push(time_program(&sandbox, BINARY, &verify_args));
        openssl_seconds.push(time_program(
            &sandbox,
            "openssl",
            &["dgst", "-sha256", &path],
        ));
    }
    Times {
        ours: median(verify_seconds),
        other: median(openssl_seconds),
    }
}

/// Runs a program that must succeed, and returns the seconds that it took.
fn time_program(sandbox: &Sandbox, program: &str, args: &[&str]) -> f64 {
    let started = Instant::now();
    let ran = sandbox.command(program, args).output().unwrap();
    assert!(ran.status.success());
    started.elapsed().as_secs_f64()
}

/// Pulls one file of 20 GiB to the disk, and returns modelcache's peak memory in MiB.
fn peak_memory_for_large_file(scratch: &Path, disk: &Path) -> f64 {
    let file = ModelFile {
        name: "large".into(),
        content: Content::zeros_on_disk(20 * 1024, &disk.join("large")),
    };
    let mut workload = Workload::with_files(scratch, vec![file]);
    workload.output = disk.join("output");
    workload.run(Tool::Modelcache).peak_memory_mib
}

/// Times modelcache and `hf` on 5,000 small files, from an origin that delays each response.
fn time_small_files(scratch: &Path) -> Times {
    let files = (0..5000)
        .map(|index| ModelFile {
            name: format!("{index}.bin"),
            content: Content::noise(index, 4096),
        })
        .collect();
    let workload = Workload::with_files(scratch, files);
    workload
        .origin
        .behave(|behavior| behavior.delay = Duration::from_millis(20));

    let [ours, hf] = workload.compare([Tool::Modelcache, Tool::Hf], 3);
    Times {
        ours: ours.seconds,
        other: hf.seconds,
    }
}
