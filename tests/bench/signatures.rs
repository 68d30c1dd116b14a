//! The part `signatures`: what checking a signature adds to a pull.

use std::fs;

use crate::{
    download::{ModelFile, Tool, Workload, push_model, scratch_folder},
    far::{far_origin, overlapping_files},
    harness::{Content, Sandbox},
    report::{Report, Table, Times},
    version,
};

const MAX_RATIO: f64 = 1.02;
/// It is the slowest to verify.
const CURVE: &str = "P-521";

pub fn measure() -> Report {
    let mut table = Table::comparison("A signed pull");
    let mut add_ratio = |work: &str, times: Times| {
        table.add_time_ratio(work, "an unsigned pull", times, MAX_RATIO);
    };
    let near = time_over_loopback();
    add_ratio("Four files, 2 GiB, over loopback", near);
    add_ratio(
        "Six shards, 3 GiB, from the far origin",
        time_from_far_origin(),
    );

    // Large pulls vary by more than the target allows, so tiny files show the signature's cost.
    let tiny = time_of_tiny_files();
    let added_ms = (tiny.ours - tiny.other) * 1e3;
    let allowed_ms = (near.other * (MAX_RATIO - 1.0) * 1e3).floor();
    table.add_figure(
        "Four files of 4 KiB, over loopback",
        "time that the signature adds",
        added_ms,
        "ms",
        allowed_ms,
    );

    let signer = version("model_signing", &["--version"]);
    Report {
        table: Some(table),
        note: format!("With model-signing {signer} and a key on {CURVE}."),
    }
}

fn time_over_loopback() -> Times {
    let scratch = scratch_folder();
    time_signed_and_unsigned(Workload::new(scratch.path(), 4), 21)
}

fn time_from_far_origin() -> Times {
    let scratch = scratch_folder();
    let files = overlapping_files(6, 512, &scratch.path().join("noise"));
    let mut workload = Workload::on(far_origin(), scratch.path(), files);
    workload.is_far = true;
    time_signed_and_unsigned(workload, 3)
}

fn time_of_tiny_files() -> Times {
    let scratch = scratch_folder();
    let files = (0..4).map(|index| ModelFile {
        name: format!("part-{index}.bin"),
        content: Content::noise(index, 4096),
    });
    time_signed_and_unsigned(Workload::with_files(scratch.path(), files.collect()), 51)
}

fn time_signed_and_unsigned(mut workload: Workload, rounds: usize) -> Times {
    let sandbox = Sandbox::new();
    sandbox.key("signer", CURVE);
    for ModelFile { name, content } in &workload.files {
        sandbox.write(
            &format!("m/{name}"),
            content.read(0, content.size() as usize),
        );
    }
    sandbox.sign("m", "signer", "");
    workload.files.push(ModelFile {
        name: "model.sig".into(),
        content: Content::new(fs::read(sandbox.path("m/model.sig")).unwrap()),
    });
    fs::remove_dir_all(sandbox.path("m")).unwrap();
    push_model(&workload.origin, &workload.files);

    workload.signer = sandbox.path("signer.pem");
    let [signed, unsigned] =
        workload.compare([Tool::ModelcacheWithSigner, Tool::Modelcache], rounds);
    signed.against(&unsigned)
}
