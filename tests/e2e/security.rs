//! Tokens, TLS, and what must never be shown.

use std::{fs, net::TcpListener, os::unix::fs::PermissionsExt, path::Path};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::harness::*;

/// Writes ca.pem, cert.pem and key.pem, for the name `modelcache` and for 127.0.0.1.
fn write_certificates(sandbox: &Sandbox) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority
        .distinguished_name
        .push(DnType::CommonName, "test authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let names = ["modelcache".into(), "127.0.0.1".into()];
    sandbox.write("ca.pem", authority.pem());
    sandbox.write(
        "cert.pem",
        CertificateParams::new(names)
            .unwrap()
            .signed_by(&key, &authority)
            .unwrap()
            .pem(),
    );
    sandbox.write("key.pem", key.serialize_pem());
}

#[track_caller]
fn assert_no_secret(folder: &Path, more: &[String]) {
    let files = files_in(folder)
        .into_iter()
        .filter_map(|name| fs::read(folder.join(name)).ok());
    for text in files
        .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
        .chain(more.iter().cloned())
    {
        assert!(!text.contains("SECRET"), "{text}");
    }
}

#[test]
fn a_token_works_with_a_trailing_newline_and_never_reaches_the_cdn() {
    let mut sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 3 * MIB);
    sandbox.origin.restrict(
        "o/m",
        Access::Private {
            token: "hf_SECRET".into(),
        },
    );
    fs::create_dir_all(sandbox.path(".cache/huggingface")).unwrap();
    sandbox.write(".cache/huggingface/token", "\u{feff}hf_SECRET\r\n");
    sandbox.run(&["plan", "o/m"]).succeeds();
    sandbox.write(".cache/huggingface/token", "hf_stale");
    sandbox.set("HF_TOKEN", "hf_SECRET\n");
    model.assert_in(sandbox.pull("o/m"));
    assert!(
        sandbox
            .origin
            .requests()
            .iter()
            .all(|seen| seen.on_cdn == seen.authorization.is_none())
    );

    sandbox.set("HF_TOKEN", "hf_SECRET\nX-Injected: 1");
    assert_no_secret(
        &sandbox.cache(),
        &[sandbox.try_pull("o/m").fails(2, &["HF_TOKEN has"]).stderr],
    );
}

#[test]
fn daemons_borrow_the_control_planes_token_and_keep_no_secret() {
    let mut sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 3 * MIB);
    sandbox.origin.restrict(
        "o/m",
        Access::Private {
            token: "hf_SECRET".into(),
        },
    );
    let url = sandbox
        .origin
        .put("w.bin", &Content::noise(1, MIB))
        .replace("://", "://me:SECRET@")
        + "?signature=SECRET";
    sandbox.set("MODELCACHE_LOG", "debug");
    let with_token = Sandbox::new().with_variables(&sandbox, &[("HF_TOKEN", "hf_SECRET")]);
    let control_plane = with_token.control_plane();
    let daemon = sandbox.daemon(&control_plane, "a", "g");
    sandbox
        .origin
        .inject(Fault::CutAfter(9).on("model.safetensors").times(1));
    control_plane.assign("m", "o/m", "g");
    control_plane.assign("signed", &url, "g");
    control_plane.assign("absent", &url.replace("w.bin", "absent"), "g");
    model.assert_in(daemon.ensure(json!({ "name": "m" })));
    daemon.ensure(json!({ "source": url }));

    let answers = [
        control_plane.call("ControlPlane/ListModels", json!({})),
        control_plane.call("ControlPlane/ListNodes", json!({})),
        daemon.call("NodeCache/List", json!({})),
        daemon.lookup(json!({ "source": url.replace("w.bin", "other") })),
    ];
    let shown = [
        &answers.map(|it| it.to_string())[..],
        &[daemon.process.stderr(), control_plane.process.stderr()],
    ]
    .concat();
    assert_no_secret(sandbox.path("a").as_ref(), &shown);
    assert_eq!(
        fs::metadata(with_token.path("state"))
            .unwrap()
            .permissions()
            .mode()
            & 0o077,
        0
    );
}

#[test]
fn serve_gives_its_token_to_nobody_on_its_open_port() {
    let mut sandbox = Sandbox::new();
    let model = sandbox.model("o/m", MIB);
    sandbox.origin.restrict(
        "o/m",
        Access::Private {
            token: "hf_SECRET".into(),
        },
    );
    let without_token = Sandbox::new().with_variables(&sandbox, &[]);
    sandbox.set("HF_TOKEN", "hf_SECRET");
    let serve = sandbox.server(&["serve"]);
    model.assert_in(serve.ensure(json!({ "source": "o/m" })));
    sandbox.model("o/other", 2 * MIB);
    sandbox.origin.restrict(
        "o/other",
        Access::Private {
            token: "hf_SECRET".into(),
        },
    );
    let stranger = without_token.daemon(&serve, "stranger", "apart");
    stranger.refuses(
        "NodeCache/Ensure",
        json!({ "source": "o/other" }),
        &["PermissionDenied"],
    );

    let url = format!(
        "http://{}/modelcache.v1.ControlPlane/ListModels",
        serve.address
    );
    assert_says(
        &sandbox
            .spawn_program("curl", &["-s", "--http1.1", "-d", "", &url])
            .finish()
            .stdout,
        &["needs HTTP/2"],
    );
}

#[test]
fn an_open_address_needs_tls_and_a_token() {
    let sandbox = Sandbox::new();
    let token = sandbox.write("token", "sesame");
    // No interface has this address, so nothing is opened even if the guard fails.
    let listen = ["--listen", "192.0.2.1:7070"];
    for command in [
        &["serve"][..],
        &["daemon", "--control-plane", "127.0.0.1:1"],
        &["controlplane", "--state-dir", "state"],
    ] {
        sandbox
            .run(&[command, &listen, &["--token-file", &token]].concat())
            .fails(2, &["--tls-cert", "--insecure"]);
        sandbox
            .run(&[command, &listen, &["--insecure"]].concat())
            .fails(2, &["cannot listen"]);
    }
}

#[test]
fn tls_and_the_token_guard_both_halves() {
    let mut sandbox = Sandbox::new();
    let model = sandbox.model("o/m", MIB);
    write_certificates(&sandbox);
    sandbox.write("token", "sesame\n");
    sandbox.write("wrong", "barley");
    for (name, value) in [
        ("TLS_CERT", "cert.pem"),
        ("TLS_KEY", "key.pem"),
        ("TLS_CA", "ca.pem"),
        ("TOKEN_FILE", "token"),
    ] {
        sandbox.set(&format!("MODELCACHE_{name}"), value);
    }
    sandbox.set("MODELCACHE_TLS_SERVER_NAME", "modelcache");
    let control_plane = sandbox.control_plane();
    let daemon = sandbox.server(&[
        "daemon",
        "--control-plane",
        &format!("https://{}", control_plane.address),
    ]);
    let assign = |header: &str| {
        let request = r#"{"name": "m", "spec": {"source": "o/m", "nodeGroups": ["default"]}}"#;
        let tls = [
            "-cacert",
            "ca.pem",
            "-authority",
            "modelcache",
            "-H",
            header,
            "-d",
            request,
        ];
        sandbox
            .spawn_program(
                "grpcurl",
                &[
                    &tls[..],
                    &[
                        &control_plane.address,
                        "modelcache.v1.ControlPlane/AssignModel",
                    ],
                ]
                .concat(),
            )
            .finish()
    };
    assert_says(&assign("x-none: 1").stderr, &["Unauthenticated"]);
    assert_says(
        &assign("authorization: Bearer barley").stderr,
        &["Unauthenticated"],
    );
    assign("authorization: Bearer sesame").succeeds();
    control_plane.wait("m", 1).succeeds();

    sandbox.origin.set_down(true);
    let _peer = sandbox.daemon_at(&format!("https://{}", control_plane.address), "peer", &[]);
    control_plane.wait("m", 2).succeeds();

    let lookup = |more: &[&str]| {
        sandbox.run(&[&["lookup", "m", "--daemon", &daemon.address], more].concat())
    };
    model.assert_in(lookup(&[]).folder());
    lookup(&["--token-file", "wrong"]).fails(1, &["token is missing or wrong"]);
    lookup(&["--tls-server-name", "impostor"]).fails(1, &["not trusted", "--tls-server-name"]);
    lookup(&["--tls-ca", "key.pem"]).fails(2, &["holds no certificate"]);
    let url = "https://modelcache/v1/lookup?name=m";
    let curl = [
        "-s",
        "--cacert",
        "ca.pem",
        "--connect-to",
        &format!("::{}", daemon.address),
        "-w",
        "%{http_code}",
        url,
    ];
    assert!(
        sandbox
            .spawn_program("curl", &curl)
            .finish()
            .stdout
            .ends_with("401")
    );
}

#[test]
fn an_origin_under_a_private_ca_is_trusted_only_when_named() {
    let files = Sandbox::new();
    write_certificates(&files);
    let chain = fs::read(files.path("cert.pem")).unwrap();
    let key = fs::read(files.path("key.pem")).unwrap();
    let mut tls = (*modelcache_transport::tls::server_config(&chain, &key).unwrap()).clone();
    tls.alpn_protocols.clear();
    let mut sandbox = Sandbox::with(TestOrigin::on(
        [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap()),
        Some(tls.into()),
    ));
    let model = sandbox.model("o/m", 5 * MIB);
    sandbox.try_pull("o/m").fails(
        1,
        &[&sandbox.origin.endpoint(), "not trusted", "SSL_CERT_FILE"],
    );
    sandbox.set("SSL_CERT_FILE", &files.path("ca.pem"));
    model.assert_in(sandbox.pull("o/m"));
}

#[test]
fn published_files_are_readable_by_all_and_writable_by_none_whatever_the_umask() {
    let sandbox = Sandbox::new();
    sandbox.model("o/m", MIB);
    let folder = sandbox
        .spawn_program("sh", &["-c", "umask 077; exec \"$0\" pull o/m", BINARY])
        .finish()
        .folder();
    let mode = |path: &Path| path.symlink_metadata().unwrap().permissions().mode() & 0o777;
    assert!(
        files_in(&folder)
            .iter()
            .all(|name| mode(&folder.join(name)) == 0o444)
    );
    assert!(
        folder
            .join("sub")
            .ancestors()
            .take_while(|it| it.starts_with(sandbox.cache()))
            .all(|it| mode(it) == 0o755)
    );
}

#[test]
fn a_malformed_key_is_never_quoted_and_the_documented_recipe_works() {
    let sandbox = Sandbox::new();
    let page = include_str!("../../docs/standalone.md");
    let recipe = page
        .split_once("<!-- tested -->\n```sh\n")
        .unwrap()
        .1
        .split_once("```")
        .unwrap()
        .0;
    sandbox
        .spawn_program("sh", &["-ec", recipe])
        .finish()
        .succeeds();
    let server = sandbox.server(&[
        "serve",
        "--tls-cert",
        "cert.pem",
        "--tls-key",
        "key.pem",
        "--token-file",
        "token",
    ]);
    let trust = [
        "--tls-ca",
        "cert.pem",
        "--tls-server-name",
        "head.example.com",
        "--token-file",
        "token",
    ];
    sandbox
        .run(&[&["ls", "--control-plane", &server.address][..], &trust].concat())
        .succeeds();

    sandbox.write(
        "flat.pem",
        fs::read_to_string(sandbox.path("key.pem"))
            .unwrap()
            .replace('\n', " "),
    );
    let ran = sandbox.run(&[
        "controlplane",
        "--state-dir",
        "state",
        "--tls-cert",
        "cert.pem",
        "--tls-key",
        "flat.pem",
    ]);
    let expected = "error: the file of --tls-key holds no key; \
        give it as PEM, unencrypted and with its line breaks\n";
    assert_eq!(ran.fails(2, &[]).stderr, expected);
}
