//! Wrong bytes, from the Hub or from the disk.

use super::*;

/// With the first, a file is stored. With the second, it is passed through.
const LIMITS: [&str; 2] = ["1Gi", "1Mi"];

#[test]
fn no_client_completes_a_file_that_the_hub_keeps_sending_wrong() {
    at_once(LIMITS, |limit| {
        let sandbox = Sandbox::new();
        let published = sandbox.publish_for_clients();
        for name in ["Q4_K_M", "config.json"] {
            sandbox.origin.inject(Fault::FlipBit(5).on(name));
        }
        let endpoint = sandbox.endpoint(&["--hub-limit", limit]);
        let cache = sandbox.path("kept");
        let llama = || endpoint.begin(&[("HF_HUB_CACHE", &cache)], "sh", &["-c", LLAMA_CLI]);
        let has_gguf = || {
            files_in(cache.as_ref())
                .iter()
                .any(|name| name.ends_with(".gguf"))
        };

        for mut client in [
            endpoint.begin_download(&[GGUF_REPO, "c-Q4_K_M.gguf"]),
            llama(),
        ] {
            assert_ne!(client.finish().code, Some(0));
        }
        assert!(!has_gguf());
        let small = endpoint.curl("/clients/model/resolve/main/config.json", &[]);
        small.assert_refuses(502, &["git blob id"]);

        // What llama.cpp has kept of the wrong file does not enter the right one.
        sandbox.origin.clear_faults();
        llama().finish().succeeds();
        let blob = format!(
            "{cache}/models--clients--model-GGUF/blobs/{}",
            published.gguf.sha256()
        );
        assert!(published.gguf.is_in(blob.as_ref()));
    });
}

#[test]
fn a_client_that_got_wrong_bytes_can_neither_finish_nor_resume_even_after_a_restart() {
    at_once(LIMITS, |limit| {
        let sandbox = Sandbox::new();
        let (_, weights) = weights_in(&sandbox, "o/m", 12 * MIB);
        sandbox
            .origin
            .inject(Fault::FlipBit(5).on(WEIGHTS).times(1));
        let hold = sandbox.origin.hold(WEIGHTS, 10 * MIB as u64);
        let mut endpoint = sandbox.endpoint(&["--hub-limit", limit, "--range-size", "2Mi"]);
        let file = sandbox.path("got");
        let curl = endpoint.begin_curl(FILE, &file, &[]);
        await_bytes_in(&file, MIB);
        drop(hold);
        let first = Answer::of(curl, &file);
        assert!(!first.is_complete && first.body.len() < 12 * MIB);

        let rest = format!("{}-", first.body.len());
        for _ in ["before a restart", "after it"] {
            for range in [&rest, "100-199"] {
                endpoint
                    .curl(FILE, &["--range", range])
                    .assert_refuses(409, &["delete the partial download"]);
            }
            endpoint.curl(FILE, &[]).assert_is(&weights);
            endpoint.restart();
        }
        if cfg!(target_os = "linux") {
            let other =
                |range| endpoint.curl(FILE, &["--interface", "127.0.0.2", "--range", range]);
            assert!(other("100-199").body == weights.read(100, 100));
            assert_eq!(other("100-").status, 409);
        }
    });
}

#[test]
fn a_client_that_left_with_wrong_bytes_cannot_resume_from_the_right_file() {
    at_once(LIMITS, |limit| {
        let sandbox = Sandbox::new();
        weights_in(&sandbox, "o/m", 12 * MIB);
        sandbox
            .origin
            .inject(Fault::FlipBit(5).on(WEIGHTS).times(1));
        let hold = sandbox.origin.hold(WEIGHTS, 10 * MIB as u64);
        let endpoint = sandbox.endpoint(&["--hub-limit", limit, "--range-size", "2Mi"]);
        let file = sandbox.path("got");
        let mut curl = endpoint.begin_curl(FILE, &file, &[]);
        await_bytes_in(&file, MIB);
        curl.kill();
        drop(hold);

        let resumed = Answer::of(
            endpoint.begin_curl(FILE, &file, &["--continue-at", "-"]),
            &file,
        );
        assert!(resumed.body.len() < 12 * MIB, "{}", resumed.headers);
        assert_eq!(
            endpoint
                .server
                .metric(r#"modelcache_failed_checks_total{found_by="hub client"}"#),
            1
        );
    });
}

#[test]
fn a_file_that_is_put_together_from_small_ranges_is_verified_before_its_last_one() {
    let cases = LIMITS.map(|limit| [(limit, false), (limit, true)]);
    at_once(cases.concat(), |(limit, is_wrong)| {
        let sandbox = Sandbox::new();
        let (_, weights) = weights_in(&sandbox, "o/m", 9 * MIB);
        if is_wrong {
            sandbox
                .origin
                .inject(Fault::FlipBit(7 * MIB as u64).on(WEIGHTS).times(1));
        }
        let endpoint = sandbox.endpoint(&["--hub-limit", limit]);
        let third = |index: usize| {
            let start = index * 3 * MIB;
            let answer = endpoint.curl(
                FILE,
                &["--range", &format!("{start}-{}", start + 3 * MIB - 1)],
            );
            (answer.status == 206 && answer.is_complete)
                .then(|| answer.body == weights.read(start as u64, 3 * MIB))
        };
        assert_eq!([third(2), third(0)], [Some(!is_wrong), Some(true)]);
        let last = (!is_wrong).then_some(true);
        assert_eq!([third(1), third(1)], [last, last]);
    });
}

#[test]
fn a_wrong_range_fails_though_the_file_was_verified_while_it_was_on_its_way() {
    let sandbox = Sandbox::new();
    let (_, weights) = weights_in(&sandbox, "o/m", 9 * MIB);
    let origin = &sandbox.origin;
    origin.inject(Fault::FlipBit(5).on(WEIGHTS).times(1));
    let endpoint = sandbox.endpoint(&[]);
    let hold = origin.hold(WEIGHTS, 7 * MIB as u64);
    let file = sandbox.path("range");
    let range = endpoint.begin_curl(FILE, &file, &["--range", &format!("0-{}", 8 * MIB - 1)]);
    await_bytes_in(&file, MIB);
    eventually("the rest is held", || hold.waiting() > 0);

    origin.clear_faults();
    endpoint.curl(FILE, &[]).assert_is(&weights);
    drop(hold);
    assert!(!Answer::of(range, &file).is_complete);
}

#[test]
fn llama_cpp_does_not_add_to_what_another_node_has_left_it() {
    let sandbox = Sandbox::new();
    let gguf = sandbox.publish_for_clients().gguf;
    let endpoint = sandbox.endpoint(&[]);
    let path = format!("/{GGUF_REPO}/resolve/main/c-Q4_K_M.gguf");
    endpoint.curl(&path, &[]).assert_is(&gguf);

    let blob = format!("kept/models--clients--model-GGUF/blobs/{}", gguf.sha256());
    let partial = sandbox.write(&format!("{blob}.downloadInProgress"), "wrong");
    let cache = sandbox.path("kept");
    endpoint
        .begin(&[("HF_HUB_CACHE", &cache)], "sh", &["-c", LLAMA_CLI])
        .finish()
        .succeeds();
    assert!(gguf.is_in(sandbox.path(&blob).as_ref()));
    assert!(!fs::exists(partial).unwrap());
}

#[test]
fn a_stored_file_that_rots_or_is_changed_is_fetched_again() {
    let sandbox = Sandbox::new();
    let (_, weights) = weights_in(&sandbox, "o/m", 3 * MIB);
    let endpoint = sandbox.endpoint(&["--scrub-every", "1s"]);
    endpoint.curl(FILE, &[]).assert_is(&weights);

    let blob = sandbox.cache().join("blobs").join(weights.sha256());
    flip_bit(&blob, MIB as u64);
    eventually("the scrub drops it", || !blob.exists());
    endpoint.curl(FILE, &[]).assert_is(&weights);

    sandbox.shell(&format!(
        "chmod u+w {0}; printf x | dd of={0} conv=notrunc",
        blob.display()
    ));
    endpoint.curl(FILE, &[]).assert_is(&weights);
}
