//! The part `signatures`: what checking a signature adds to a pull.

use std::fs;

use crate::{
    download::{ModelFile, Tool, Workload, push_model, scratch_folder},
    far::{far_origin, overlapping_files},
    harness::{Content, Sandbox},
    report::{Report, Table},
    version,
};

const MAX_RATIO: f64 = 1.02;
/// It is the slowest to verify.
const CURVE: &str = "P-521";

pub fn measure() -> Report {
    let mut table = Table::comparison("A signed pull");
    let scratch = scratch_folder();
    let workload = Workload::new(scratch.path(), 4);
    compare(&mut table, "Four files, 2 GiB, over loopback", workload, 21);

    let scratch = scratch_folder();
    let files = overlapping_files(6, 512, &scratch.path().join("noise"));
    let mut workload = Workload::on(far_origin(), scratch.path(), files);
    workload.is_far = true;
    compare(
        &mut table,
        "Six shards, 3 GiB, from the far origin",
        workload,
        3,
    );

    let signer = version("model_signing", &["--version"]);
    Report {
        table: Some(table),
        note: format!("With model-signing {signer} and a key on {CURVE}."),
    }
}

fn compare(table: &mut Table, work: &str, mut workload: Workload, rounds: usize) {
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
    table.add_time_ratio(
        work,
        "an unsigned pull",
        signed.against(&unsigned),
        MAX_RATIO,
    );
}
