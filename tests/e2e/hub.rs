//! The Hub's download links, URIs, filters and tokens, compared with its own client, `hf`.

use std::path::Path;

use crate::harness::*;

const WEIGHTS: &str = "model.safetensors";

fn resolves_of(sandbox: &Sandbox, name: &str) -> usize {
    sandbox
        .origin
        .requests()
        .iter()
        .filter(|it| !it.on_cdn && it.path.contains("/resolve/") && it.path.ends_with(name))
        .count()
}

fn push(sandbox: &Sandbox, branch: &str, names: &[&str]) -> String {
    let contents: Vec<_> = names
        .iter()
        .map(|name| Content::new(format!("{branch} {name}")))
        .collect();
    sandbox.origin.push(
        "o/m",
        branch,
        &names.iter().copied().zip(&contents).collect::<Vec<_>>(),
    )
}

fn by_hf(sandbox: &Sandbox, args: &[&str]) -> Vec<String> {
    let folder = sandbox.path(&format!("hf-{:08x}", fastrand::u32(..)));
    let variables = [
        ("HF_HUB_DISABLE_XET", "1"),
        ("HF_HUB_DISABLE_TELEMETRY", "1"),
    ];
    sandbox
        .spawn_with(
            &variables,
            "hf",
            &[&["download", "--local-dir", &folder], args].concat(),
        )
        .finish()
        .succeeds();
    contents_of(Path::new(&folder))
        .into_iter()
        .filter(|file| !file.starts_with(".cache/"))
        .collect()
}

#[test]
fn each_file_costs_one_resolve_and_none_has_a_range() {
    let sandbox = Sandbox::new();
    let contents = [40 * MIB, 9 * MIB, MIB + 1, 99].map(|size| Content::noise(1, size));
    let names = ["a.bin", "b.bin", "c.bin", "d.json"];
    sandbox.origin.push(
        "o/m",
        "main",
        &names.into_iter().zip(&contents).collect::<Vec<_>>(),
    );
    let folder = sandbox.pull("o/m");
    for (name, content) in names.iter().zip(&contents) {
        assert!(content.is_in(&folder.join(name)));
        assert_eq!(resolves_of(&sandbox, name), 1, "{name}");
    }
    assert!(
        sandbox
            .origin
            .requests()
            .iter()
            .all(|it| it.status < 400 && (it.on_cdn || it.range.is_none()))
    );
}

#[test]
fn an_expired_link_costs_one_more_however_the_cdn_says_so() {
    at_once([400, 403, 404, 410], |status| {
        let sandbox = Sandbox::new();
        sandbox
            .origin
            .behave(|it| it.status_of_expiry = Some(status));
        let model = sandbox.model("o/m", 60 * MIB);
        // With so few and short ranges, the link has served several before the hold, and others
        // are still to be requested after it.
        let limits = ["--origin-connections=5", "--range-size=2Mi"];
        let hold = sandbox.origin.hold(WEIGHTS, 21 * MIB as u64);
        let mut pull =
            sandbox.spawn(&[&["pull", "o/m", "--stall-timeout=1h"], &limits[..]].concat());
        eventually("several ranges are in flight", || hold.waiting() >= 4);
        sandbox.origin.expire_links();
        drop(hold);
        model.assert_in(pull.finish().folder());
        assert!(
            sandbox
                .origin
                .requests()
                .iter()
                .any(|seen| seen.status == status)
        );
        assert_eq!(resolves_of(&sandbox, WEIGHTS), 2, "{status}");
    });
}

#[test]
fn a_link_that_is_bound_to_its_method_or_its_range_is_replaced_once() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 40 * MIB);
    sandbox.origin.behave(|it| it.signs_method = true);
    model.assert_in(sandbox.pull("o/m"));
    assert_eq!(resolves_of(&sandbox, WEIGHTS), 2);

    // Given as a plain URL, the file is first probed, and then requested with a range.
    let url = format!("{}/o/m/resolve/main/{WEIGHTS}", sandbox.origin.endpoint());
    let report = sandbox
        .pull_with(&[], &[&url, "--output", "json"])
        .succeeds()
        .json();
    assert_eq!(resolves_of(&sandbox, WEIGHTS) - 2, 3);
    assert_eq!(text(&report["files"][0]["sha256"]), model.weights.sha256());
    assert_eq!(
        report["verification"], "Verified",
        "the redirect states the digest"
    );
}

#[test]
fn a_uri_means_what_it_means_to_hf_and_a_branch_keeps_its_slash() {
    let sandbox = Sandbox::new();
    let names = ["config.json", "sub/a b.bin", "sub/w.bin", "logo@2x.png"];
    let commit = push(&sandbox, "main", &names);
    for branch in ["v1", "feature/x", "refs/pr/3"] {
        push(&sandbox, branch, &names);
    }
    for uri in [
        "hf://models/o/m",
        "hf://o/m@main/sub/w.bin",
        &format!("hf://o/m@{commit}/config.json"),
        "hf://models/o/m@v1/sub/w.bin",
        "hf://o/m@v1/sub/a b.bin",
        "hf://o/m@v1/sub/",
        "hf://o/m@feature%2Fx/config.json",
        "hf://o/m@refs/pr/3/config.json",
        "hf://o/m/logo@2x.png",
    ] {
        assert_eq!(
            contents_of(sandbox.pull(uri)),
            by_hf(&sandbox, &[uri]),
            "{uri}"
        );
    }
    assert_eq!(
        contents_of(sandbox.pull("hf://o/m@feature/x")),
        by_hf(&sandbox, &["o/m", "--revision", "feature/x"])
    );
    sandbox
        .try_pull("hf://o/m@v1/absent")
        .fails(1, &["the path absent matches none"]);
    sandbox
        .try_pull("hf://o/m@v2/sub")
        .fails(1, &["no such revision"]);
    sandbox
        .try_pull("hf://o/m/sub@v2")
        .fails(1, &["no such revision"]);
    sandbox
        .try_pull("o/m:Q4_K_M")
        .fails(1, &["no such revision", "include \"*Q4_K_M*\""]);
}

#[test]
fn a_folder_behind_a_revision_is_no_hit_for_the_whole_commit() {
    let sandbox = Sandbox::new();
    let commit = push(&sandbox, "v1", &["config.json", "sub/w.bin"]);
    let server = sandbox.server(&["serve"]);
    let folder = server.ensure(json!({ "source": "hf://o/m@v1/sub" }));
    assert_eq!(files_in(folder.as_ref()), ["sub/w.bin"]);
    for source in [
        "hf://o/m@v1/sub",
        "hf://o/m/sub@v1",
        &format!("hf://o/m@{commit}/sub"),
    ] {
        assert_eq!(server.hit(json!({ "source": source })), folder);
    }
    server.miss(json!({ "source": format!("hf://o/m@{commit}") }));

    push(&sandbox, "v2", &["sub/w.bin"]);
    push(&sandbox, "v2/sub", &["of-the-branch"]);
    server.ensure(json!({ "source": "hf://o/m/sub@v2" }));
    assert_eq!(
        files_in(
            server
                .ensure(json!({ "source": "hf://o/m@v2/sub" }))
                .as_ref()
        ),
        ["of-the-branch"]
    );
}

#[test]
fn a_pattern_selects_what_it_selects_for_hf() {
    let sandbox = Sandbox::new();
    push(
        &sandbox,
        "main",
        &[
            "a[1].bin",
            "a1.bin",
            "a-.bin",
            "a^.bin",
            "]x",
            "sub/a1.bin",
            ".hidden",
            "A1.BIN",
        ],
    );
    for pattern in [
        "a[1*",
        "a[1].bin",
        "a[[]1].bin",
        "a[!1].bin",
        "a[^1].bin",
        "a[0-9-].bin",
        "[]]?",
        "**/a*",
        "sub\\",
        "*n",
    ] {
        let ours = sandbox.run(&["pull", "o/m", "--include", pattern]).folder();
        assert_eq!(
            contents_of(ours),
            by_hf(&sandbox, &["o/m", "--include", pattern]),
            "{pattern}"
        );
    }
}

#[test]
fn the_token_is_found_where_hf_finds_it() {
    let sandbox = Sandbox::new();
    push(&sandbox, "main", &["config.json"]);
    sandbox.write(".cache/huggingface/token", "stored\n");
    sandbox.write("other/token", "other\r\n");
    let last_token = || sandbox.origin.requests().pop().unwrap().authorization;
    for variables in [
        &[][..],
        &[("HUGGING_FACE_HUB_TOKEN", "old")],
        &[("HUGGING_FACE_HUB_TOKEN", "old"), ("HF_TOKEN", "new")],
        &[("HF_TOKEN", ""), ("HF_HOME", "~/other")],
        &[("HF_TOKEN_PATH", "$HOME/other/token")],
        &[("HF_TOKEN", "new"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")],
    ] {
        let hf = ["download", "o/m", "config.json", "--force-download"];
        sandbox.spawn_with(variables, "hf", &hf).finish().succeeds();
        let theirs = last_token();
        sandbox.pull_with(variables, &["o/m"]).succeeds();
        assert_eq!(last_token(), theirs, "{variables:?}");
    }
    let file = sandbox.write(".cache/huggingface/token", b"t\xe4ken");
    sandbox
        .try_pull("o/m")
        .fails(2, &[&file, "not valid UTF-8"]);
    sandbox.pull(&sandbox.origin.put("needs-no-token", &Content::new("x")));
}

#[test]
fn a_token_that_is_replaced_during_a_download_is_read_again() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 120 * MIB);
    let accept = |token: &str| {
        sandbox.write(".cache/huggingface/token", token);
        sandbox.origin.restrict(
            "o/m",
            Access::Private {
                token: token.into(),
            },
        );
    };
    accept("first");
    let hold = sandbox.origin.hold(WEIGHTS, 0);
    let mut pull = sandbox.spawn(&["pull", "o/m"]);
    eventually("the download is under way", || hold.waiting() > 0);
    accept("second");
    sandbox.origin.expire_links();
    drop(hold);
    model.assert_in(pull.finish().folder());
    assert!(
        sandbox
            .origin
            .requests()
            .iter()
            .any(|seen| seen.status == 401)
    );
}

#[test]
fn a_mirror_is_asked_for_the_pages_that_it_links_to_the_hub() {
    let sandbox = Sandbox::new();
    let hub = TestOrigin::start();
    push(&sandbox, "main", &["a", "b", "c", "d", "e"]);
    sandbox.origin.behave(|it| {
        it.page_size = Some(2);
        it.prefix = "/artifactory/hf".into();
        it.upstream = Some(hub.endpoint());
    });
    let pulled = sandbox.pull_with(&[("HF_ENDPOINT", &sandbox.origin.endpoint())], &["o/m"]);
    assert_eq!(files_in(&pulled.folder()), ["a", "b", "c", "d", "e"]);
    assert_eq!(hub.requests().len(), 0);
}
