//! `pull --from`, which takes files from a folder or a Hub cache that a machine had before.

use crate::harness::*;

/// Every entry with its inode, links, mode, size and dates of change.
const DESCRIBE: &str = "find earlier -printf '%p %i %n %m %s %T@ %C@\\n' | sort";

/// Pulls into a new cache, and returns how many bytes came from the origin.
fn pull_from(sandbox: &Sandbox, folder: &str, model: &Model) -> u64 {
    let before = sandbox.shell(DESCRIBE);
    let weights_before = sandbox.origin.bytes_sent_of("model.safetensors");
    let report = sandbox
        .pull_with(&[], &["o/m", "--from", folder, "-o", "json"])
        .succeeds()
        .json();
    model.assert_in(text(&report["path"]));
    assert_eq!(sandbox.shell(DESCRIBE), before);

    let fetched = report["fetchedBytes"].as_u64().unwrap();
    let sent = sandbox.origin.bytes_sent_of("model.safetensors") - weights_before;
    // The report leaves out the bytes that hedges have wasted.
    assert!(sent <= fetched + fetched / 20, "{sent} for {fetched}");
    fetched
}

#[test]
fn a_real_hub_cache_gives_all_that_it_has_of_any_commit() {
    let sandbox = Sandbox::new();
    let model = sandbox.model_beside("o/m", 3 * MIB, &[("dropped", &Content::new("later"))]);
    let home = sandbox.path("earlier");
    sandbox
        .spawn_with(&[("HF_HOME", &home)], "hf", &["download", "o/m"])
        .finish()
        .succeeds();
    let moved_on = sandbox.model("o/m", 3 * MIB);
    assert_ne!(moved_on.commit, model.commit);

    let snapshot = format!("earlier/hub/models--o--m/snapshots/{}", model.commit);
    for folder in [
        "earlier",
        "earlier/hub",
        "earlier/hub/models--o--m",
        &snapshot,
    ] {
        assert_eq!(pull_from(&sandbox, folder, &model), 0, "{folder}");
    }
}

#[test]
fn only_what_a_plain_folder_lacks_or_has_wrong_is_fetched() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 3 * MIB);
    sandbox.folder_with_model("earlier", 3 * MIB);
    assert_eq!(pull_from(&sandbox, "earlier", &model), 0);

    sandbox.shell(
        "rm earlier/sub/config.json; echo '{\"layers\": 3}' | tr -d '\\n' > earlier/config.json",
    );
    assert_eq!(pull_from(&sandbox, "earlier", &model), model.config.size());

    sandbox.folder_with_model("earlier", 3 * MIB);
    flip_bit(
        sandbox.path("earlier/model.safetensors").as_ref(),
        2 * MIB as u64,
    );
    assert_eq!(pull_from(&sandbox, "earlier", &model), model.weights.size());

    sandbox.shell("rm earlier/model.safetensors; mkfifo earlier/model.safetensors");
    assert_eq!(pull_from(&sandbox, "earlier", &model), model.weights.size());
    sandbox
        .run(&["pull", "o/m", "--from", "absent"])
        .fails(1, &["absent", "check the path"]);
}

#[test]
fn a_file_that_nothing_can_prove_is_fetched() {
    let sandbox = Sandbox::new();
    let content = Content::new("the origin's");
    let url = sandbox.origin.put("w.bin", &content);
    sandbox.write("earlier/w.bin", "somebody's!!");

    let folder = sandbox
        .pull_with(&[], &[&url, "--from", "earlier"])
        .folder();
    assert!(content.is_in(&folder.join("w.bin")));
}
