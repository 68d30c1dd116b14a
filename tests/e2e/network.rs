//! Proxies, private CAs, and which hosts may be called.

use crate::harness::*;

#[test]
fn a_proxy_and_a_private_ca_work_alone_and_together() {
    let sandbox = Sandbox::new();
    let content = Content::noise(1, 5 * MIB);
    let site = sandbox.site();
    let plain = site.minio(&[]);
    let (private, authority) = site.minio_with_tls(&[]);
    let proxy = site.proxy();
    [&plain, &private]
        .iter()
        .for_each(|minio| minio.upload(&[("m/w.bin", &content)]));
    let pull = |minio: &Backend, more: &[(&str, &str)]| {
        let requests = || proxy.process.stdout().matches("Request (").count();
        let before = requests();
        let ran = sandbox.pull_with(
            &[&MINIO_KEYS[..], &[("AWS_ENDPOINT_URL", &minio.url)], more].concat(),
            &["s3://models/m"],
        );
        (ran, requests() > before)
    };
    let through = [
        ("HTTP_PROXY", proxy.url.as_str()),
        ("HTTPS_PROXY", &proxy.url),
    ];
    let trusting = [("SSL_CERT_FILE", authority.as_str())];
    for (minio, variables, is_proxied) in [
        (&plain, vec![], false),
        (&plain, through.into(), true),
        (&private, trusting.into(), false),
        (&private, vec![("AWS_CA_BUNDLE", &authority)], false),
        (&private, [&through[..], &trusting].concat(), true),
        (
            &private,
            [
                &through[..],
                &trusting,
                &[("NO_PROXY", "example.com, 127.0.0.0/8")],
            ]
            .concat(),
            false,
        ),
    ] {
        let (ran, was_proxied) = pull(minio, &variables);
        assert!(
            content.is_in(&ran.folder().join("w.bin")) && was_proxied == is_proxied,
            "{variables:?}"
        );
    }
    for variables in [&through[..], &[]] {
        pull(&private, variables).0.fails(
            1,
            &[
                &private.url,
                r#"issued by "Example Corp Root""#,
                "SSL_CERT_FILE",
            ],
        );
    }
    let wrong = proxy.url.replace("proxy-password", "hunter2");
    assert!(
        !pull(&private, &[("HTTPS_PROXY", &wrong)])
            .0
            .fails(1, &["through the proxy 127."])
            .stderr
            .contains("hunter2")
    );
    pull(
        &plain,
        &[("HTTP_PROXY", "http://127.0.0.1:1#x@127.0.0.1:1")],
    )
    .0
    .fails(2, &["HTTP_PROXY", "%23"]);
}

#[test]
fn the_halves_and_peers_call_each_other_past_the_proxy() {
    let hub = Sandbox::new();
    let model = hub.model("o/m", 3 * MIB);
    let proxy = hub.site().proxy();
    let sandbox = Sandbox::new().with_variables(
        &hub,
        &[("HTTP_PROXY", &proxy.url), ("HTTPS_PROXY", &proxy.url)],
    );
    let control_plane = sandbox.control_plane();
    let nodes = ["a", "b"].map(|node| sandbox.daemon(&control_plane, node, "g"));
    control_plane.assign("m", "o/m", "g");
    control_plane.wait("m", 2).succeeds();
    nodes
        .iter()
        .for_each(|node| model.assert_in(node.hit(json!({ "name": "m" }))));
    let log = proxy.process.stdout();
    assert!(
        log.contains("/api/models/o/m")
            && !nodes
                .iter()
                .chain([&control_plane])
                .any(|it| log.contains(&it.address)),
        "{log}"
    );
}

#[test]
fn a_list_of_origins_holds_at_each_redirect_and_local_addresses_can_be_denied() {
    let sandbox = Sandbox::new();
    sandbox.model("o/m", MIB);
    sandbox
        .run(&["pull", "o/m", "--deny-local-origins"])
        .fails(1, &["loopback or link-local"]);
    sandbox
        .run(&["pull", "o/m", "--allowed-origins", "huggingface.co,*.hf.co"])
        .fails(1, &["not among the allowed origins"]);
    assert!(sandbox.origin.requests().is_empty());
    sandbox
        .run(&[
            "pull",
            "o/m",
            "--allowed-origins",
            &sandbox.origin.endpoint(),
        ])
        .fails(1, &["not among the allowed origins"]);
    assert!(!sandbox.origin.requests().iter().any(|seen| seen.on_cdn));
    sandbox
        .run(&["pull", "o/m", "--allowed-origins", "127.0.0.1"])
        .succeeds();
    sandbox
        .run(&["pull", "o/m", "--allowed-origins", "*"])
        .fails(2, &["not a host"]);
}
