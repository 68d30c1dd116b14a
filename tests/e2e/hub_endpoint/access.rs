//! Private and gated repositories, and where tokens go.

use super::*;

const TOKEN: &str = "hf_RightTokenRightTokenRightTokenRight";
const WITH_TOKEN: [&str; 2] = ["--oauth2-bearer", TOKEN];

fn private(token: &str) -> Access {
    Access::Private {
        token: token.into(),
    }
}

fn gated(token: &str, masks: bool) -> Access {
    Access::Gated {
        token: token.into(),
        masks,
    }
}

/// Returns the status with which every form of request for the weights is refused.
#[track_caller]
fn refusal(endpoint: &Endpoint, commit: &str, caller: &[&str]) -> u16 {
    let mut statuses = Vec::new();
    for revision in ["main", commit] {
        for form in [&[][..], &["--head"], &["--range", "0-9"]] {
            let path = format!("/o/m/resolve/{revision}/{WEIGHTS}");
            statuses.push(endpoint.curl(&path, &[caller, form].concat()).status);
        }
    }
    statuses.dedup();
    assert!(matches!(statuses[..], [400..=499]), "{statuses:?}");
    statuses[0]
}

#[test]
fn only_a_caller_with_access_gets_what_another_has_fetched_or_declared() {
    type Restriction = fn(&str) -> Access;
    let cases: [(Restriction, u16); 3] = [
        (private, 401),
        (|token| gated(token, true), 403),
        (|token| gated(token, false), 403),
    ];
    for is_declared in [false, true] {
        at_once(cases, |(restriction, status)| {
            let mut sandbox = Sandbox::new();
            let card = Content::new("# Card");
            let model = sandbox.model_beside("o/m", 3 * MIB, &[("README.md", &card)]);
            sandbox.origin.restrict("o/m", restriction(TOKEN));
            // The daemon's own token is never a caller's.
            sandbox.set("HF_TOKEN", TOKEN);
            let endpoint = sandbox.endpoint(&["--hub-refresh-after", "1s"]);
            if is_declared {
                let spec = json!({ "source": "o/m", "hubName": "o/m", "nodeGroups": ["default"] });
                endpoint.server.assign_spec("m", spec);
                endpoint.server.wait("m", 1).succeeds();
            }
            endpoint.curl(FILE, &WITH_TOKEN).assert_is(&model.weights);
            assert_one_copy(sandbox.origin.bytes_sent_of(WEIGHTS), model.weights.size());

            let may_read_card = endpoint.curl("/o/m/resolve/main/README.md", &[]).status == 200;
            assert_eq!(may_read_card, status == 403);
            assert_eq!(refusal(&endpoint, &model.commit, &[]), status);
            assert_eq!(
                refusal(&endpoint, &model.commit, &["--oauth2-bearer", "hf_wrong"]),
                status
            );
            let listing = endpoint.curl("/api/models/o/m/tree/main", &[]).body;
            let shows_digest = String::from_utf8_lossy(&listing).contains(model.weights.sha256());
            assert_eq!(
                shows_digest,
                matches!(restriction(""), Access::Gated { masks: false, .. })
            );

            sandbox
                .origin
                .restrict("o/m", restriction("hf_its_successor"));
            endpoint.await_status(status, FILE, &WITH_TOKEN);
            sandbox.origin.set_down(true);
            assert_ne!(endpoint.curl(FILE, &WITH_TOKEN).status, 200);
            assert_ne!(endpoint.curl(FILE, &[]).status, 200);
        });
    }
}

#[test]
fn the_real_client_gets_a_gated_model_with_its_token_and_its_usual_error_without() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", MIB);
    sandbox.origin.restrict("o/m", gated(TOKEN, true));
    let endpoint = sandbox.endpoint(&[]);
    model.assert_in(endpoint.download(&["o/m", "--token", TOKEN]).folder());

    let script = "import huggingface_hub as hub; hub.snapshot_download('o/m')";
    endpoint
        .begin(&[], "transformers-python", &["-c", script])
        .finish()
        .fails(1, &["GatedRepoError"]);
}

#[test]
fn a_token_is_trusted_during_an_outage_only_for_its_grace_and_not_after_a_restart() {
    let sandbox = Sandbox::new();
    let (_, weights) = weights_in(&sandbox, "o/m", MIB);
    sandbox.origin.restrict("o/m", private(TOKEN));
    let start = |grace: &str| {
        let args = [
            "--hub-refresh-after",
            "1s",
            "--hub-token-grace",
            grace,
            "--cache-dir",
            grace,
        ];
        let endpoint = sandbox.endpoint(&args);
        endpoint.curl(FILE, &WITH_TOKEN).assert_is(&weights);
        endpoint
    };
    let [mut lenient, strict] = ["1h", "2s"].map(start);

    sandbox.origin.set_down(true);
    strict.await_status(503, FILE, &WITH_TOKEN);
    lenient.curl(FILE, &WITH_TOKEN).assert_is(&weights);
    lenient.restart();
    assert_eq!(lenient.curl(FILE, &WITH_TOKEN).status, 503);
}

#[test]
fn a_caller_with_a_good_token_finishes_a_download_that_a_revoked_one_began() {
    let sandbox = Sandbox::new();
    let (_, weights) = weights_in(&sandbox, "o/m", 12 * MIB);
    let origin = &sandbox.origin;
    origin.restrict("o/m", private("hf_old"));
    let hold = origin.hold(WEIGHTS, 8 * MIB as u64);
    let endpoint =
        Endpoint::of(sandbox.server(&["serve", "--hub-listen=127.0.0.1:0", "--stall-timeout=2s"]));
    let begin = |token: &str| {
        let file = sandbox.path(token);
        let curl = endpoint.begin_curl(FILE, &file, &["--oauth2-bearer", token]);
        await_bytes_in(&file, 7 * MIB);
        (curl, file)
    };
    let revoked = begin("hf_old");
    origin.restrict("o/m", private(TOKEN));
    let good = begin(TOKEN);

    origin.expire_links();
    assert!(!Answer::of(revoked.0, &revoked.1).is_complete);
    drop(hold);
    Answer::of(good.0, &good.1).assert_is(&weights);
}

#[test]
fn a_public_repository_that_turns_private_is_refused_and_stays_so_in_an_outage() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", MIB);
    let mut endpoint = sandbox.endpoint(&["--hub-refresh-after", "1s"]);
    endpoint.curl(FILE, &[]).assert_is(&model.weights);

    sandbox.origin.restrict("o/m", private(TOKEN));
    endpoint.await_status(401, FILE, &[]);
    sandbox.origin.set_down(true);
    let by_commit = format!("/o/m/resolve/{}/{WEIGHTS}", model.commit);
    for _ in ["before a restart", "after it"] {
        assert_ne!(endpoint.curl(&by_commit, &[]).status, 200);
        assert_ne!(endpoint.curl(FILE, &[]).status, 200);
        endpoint.restart();
    }
}

#[test]
fn a_token_reaches_only_the_hub_and_a_private_file_only_its_own_group() {
    let mut sandbox = Sandbox::new();
    sandbox.set("MODELCACHE_LOG", "debug");
    let (_, weights) = weights_in(&sandbox, "o/m", 5 * MIB);
    weights_in(&sandbox, "o/other", 1);
    sandbox.origin.restrict("o/m", gated(TOKEN, true));
    let control_plane = sandbox.control_plane();
    let to_control_plane = Wire::to(&control_plane.address);
    let mut recordings = vec![to_control_plane.record_towards(Towards::Target)];
    let mut start = |node: &str, group: &str| {
        let to_node = Wire::new();
        recordings.push(to_node.record_towards(Towards::Target));
        let args = [
            "--group",
            group,
            "--advertise",
            &to_node.address,
            "--hub-listen",
            "127.0.0.1:0",
        ];
        let daemon =
            sandbox.daemon_at(&format!("http://{}", to_control_plane.address), node, &args);
        to_node.lead_to(Some(&daemon.address));
        Endpoint::of(daemon)
    };

    let endpoints = [start("a", "g"), start("b", "g"), start("c", "other")];
    for (endpoint, copies) in endpoints.iter().zip([1, 1, 2]) {
        endpoint
            .curl(&format!("{FILE}?token={TOKEN}"), &WITH_TOKEN)
            .assert_is(&weights);
        assert_one_copy(sandbox.origin.bytes_sent(), copies * weights.size());
    }
    // This refusal repeats the token, as some servers do. The first request has no token.
    sandbox.origin.restrict("o/other", private(TOKEN));
    sandbox.origin.inject(
        Fault::Saying(500, format!("no way, {TOKEN}"))
            .on("/api/models/o/other")
            .after(1),
    );
    let failure = endpoints[0].curl("/api/models/o/other", &WITH_TOKEN);
    failure.assert_refuses(503, &["no way"]);

    let overheard: String = recordings.iter().map(|recorded| recorded()).collect();
    assert!(overheard.contains("/peer/hub/") && !overheard.contains(TOKEN));
    assert!(
        sandbox
            .origin
            .requests()
            .iter()
            .all(|it| !it.on_cdn || it.authorization.is_none())
    );
    for server in endpoints
        .iter()
        .map(|endpoint| &endpoint.server)
        .chain([&control_plane])
    {
        assert!(!server.process.stderr().contains(TOKEN));
        assert!(!server.page("/metrics").contains(TOKEN));
    }
    let search = sandbox
        .spawn_program("grep", &["-r", TOKEN, "a", "b", "c", "state"])
        .finish();
    assert_eq!(search.code, Some(1), "{search:?}");
}

#[test]
fn a_peer_gets_no_file_by_its_key_alone() {
    let sandbox = Sandbox::new();
    let (_, weights) = weights_in(&sandbox, "o/m", MIB);
    let endpoint = sandbox.endpoint(&[]);
    endpoint.curl(FILE, &[]).assert_is(&weights);

    let key = files_in(&sandbox.cache().join("endpoint/files")).remove(0);
    let url = format!(
        "http://{}/peer/hub/{key}/{}/0",
        endpoint.server.address,
        weights.sha256()
    );
    let asked = sandbox.shell(&format!(
        "curl -s -w '%{{http_code}}' -H 'modelcache-node: n' {url}"
    ));
    assert_eq!(asked, "403");
}

#[test]
fn the_rules_on_allowed_hosts_apply_to_the_hub_and_to_its_redirects() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", MIB);
    let hub = sandbox.origin.endpoint().replace("http://", "");

    let only_hub = sandbox.endpoint(&["--allowed-origins", &hub, "--cache-dir", "one"]);
    only_hub
        .curl("/o/m/resolve/main/config.json", &[])
        .assert_is(&model.config);
    only_hub.curl(FILE, &[]).assert_refuses(403, &["allowed"]);
    assert!(
        sandbox
            .origin
            .requests()
            .iter()
            .all(|request| !request.on_cdn)
    );

    let requests = sandbox.origin.requests().len();
    let nothing_local = sandbox.endpoint(&["--deny-local-origins", "--cache-dir", "two"]);
    nothing_local
        .curl(FILE, &WITH_TOKEN)
        .assert_refuses(403, &["loopback"]);
    assert_eq!(sandbox.origin.requests().len(), requests);
}
