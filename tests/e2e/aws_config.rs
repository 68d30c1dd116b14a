//! modelcache can read from an S3 store whatever boto3 and curl can, with the same configuration.

use crate::harness::*;

const BOTO3: &str = "import boto3; boto3.client('s3').download_file('models', 'm/w.bin', 'theirs')";

fn keys() -> String {
    format!(
        "aws_access_key_id = {}\naws_secret_access_key = {}\n",
        MINIO_KEYS[0].1, MINIO_KEYS[1].1
    )
}

/// Checks that boto3 and modelcache both read the object, with these variables and the sandbox's
/// files.
#[track_caller]
fn assert_both_read(sandbox: &Sandbox, store: &Backend, variables: &[(&str, &str)]) {
    // Set a proxy that does not exist, so that a client that misses the endpoint cannot call AWS.
    let guards = [
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("HTTPS_PROXY", "http://127.0.0.1:1"),
        ("NO_PROXY", store.host()),
    ];
    let variables = [variables, &guards].concat();
    sandbox
        .spawn_with(&variables, "kserve-python", &["-c", BOTO3])
        .finish()
        .succeeds();
    assert_eq!(
        contents_of(sandbox.pull_with(&variables, &["s3://models/m"]).folder()),
        ["w.bin=weights"]
    );
}

#[test]
fn config_files_are_read_as_boto3_reads_them() {
    let sandbox = Sandbox::new();
    let minio = sandbox.site().minio(&[]);
    minio.upload(&[("m/w.bin", &Content::new("weights"))]);
    let url = &minio.url;
    let keys = keys();
    let printed =
        json!({ "Version": 1, "AccessKeyId": MINIO_KEYS[0].1, "SecretAccessKey": MINIO_KEYS[1].1 });
    let process = format!(
        "cat \"{}\"",
        sandbox.write("my keys.json", printed.to_string())
    );
    let wrong =
        "aws_access_key_id = wrong\naws_secret_access_key = wrong\naws_session_token = wrong\n";
    let dead = "http://127.0.0.1:1";
    for (config, credentials, variables) in [
        (
            format!("[default]\nendpoint_url = {url}\nsts =\n  endpoint_url = {dead}\n{wrong}"),
            format!("[default]\n{keys}"),
            &[][..],
        ),
        (
            format!(
                "[profile \"a b\"]\nservices = own\nendpoint_url = {dead}\n{keys}[services own]\n\
                 s3 =\n  endpoint_url = {url}\n"
            ),
            format!("[default]\n{wrong}"),
            &[("AWS_DEFAULT_PROFILE", "a b")],
        ),
        (
            format!(
                "[DEFAULT]\nendpoint_url: {url}\n[profile p]\ncredential_process = {process}\n"
            ),
            String::new(),
            &[("AWS_PROFILE", "p")],
        ),
        (
            format!("[default]\nendpoint_url = {url}\n"),
            format!("[default]\n{wrong}"),
            &MINIO_KEYS,
        ),
        (
            format!(
                "[default]\nendpoint_url = {url}\nregion = us-east-1\n\
                 role_arn = arn:aws:iam::123456789012:role/reader\nsource_profile = base\n"
            ),
            format!("[base]\n{keys}"),
            &[],
        ),
    ] {
        sandbox.write(".aws/config", config);
        sandbox.write(".aws/credentials", credentials);
        assert_both_read(&sandbox, &minio, variables);
    }

    let file = sandbox.write(".aws/config", "[default\n");
    sandbox
        .pull_with(&[("AWS_ENDPOINT_URL", url)], &["s3://models/m"])
        .fails(2, &[&file, "line 1"]);
    assert_says(
        &minio.pull("m", &[]).succeeds().stderr,
        &["going on without", &file],
    );
    sandbox.write(
        ".aws/config",
        format!(
            "[default]\nendpoint_url = {url}\ncredential_process = sh -c 'echo SECRET; exit 3'"
        ),
    );
    let failed = sandbox
        .try_pull("s3://models/m")
        .fails(1, &["credential_process", "exit status: 3"]);
    assert!(!failed.stderr.contains("SECRET"));
    sandbox
        .pull_with(&[("S3_ANONYMOUS", "true")], &["s3://models/m"])
        .fails(1, &["refuses access"]);
}

#[test]
fn a_region_of_any_name_and_the_addressing_style_are_used() {
    let sandbox = Sandbox::new();
    let minio = sandbox.site().minio(&[
        ("MINIO_DOMAIN", "minio.test"),
        ("MINIO_SITE_REGION", "RegionOne"),
    ]);
    let upload = "import boto3; s3 = boto3.client('s3'); s3.create_bucket(Bucket='models'); \
        s3.put_object(Bucket='models', Key='m/w.bin', Body=b'weights')";
    let variables = [&minio.access()[..], &[("AWS_DEFAULT_REGION", "RegionOne")]].concat();
    sandbox
        .spawn_with(&variables, "kserve-python", &["-c", upload])
        .finish()
        .succeeds();
    assert_both_read(&sandbox, &minio, &variables);
    sandbox
        .pull_with(
            &[&minio.access()[..], &[("AWS_REGION", "other")]].concat(),
            &["s3://models/m"],
        )
        .fails(1, &["RegionOne", "set AWS_REGION"]);

    // MinIO stands in for the proxy, so that no name has to resolve.
    let config = format!(
        "[default]\nregion = RegionOne\nendpoint_url = http://minio.test\n\
         s3 =\n  addressing_style = virtual\n{}",
        keys()
    );
    sandbox.write(".aws/config", config);
    sandbox
        .pull_with(
            &[("HTTP_PROXY", &minio.url)],
            &["s3://models/m", "--allowed-origins", "models.minio.test"],
        )
        .succeeds();
}

#[test]
fn a_self_signed_certificate_is_trusted_if_it_is_given_and_names_the_host() {
    let sandbox = Sandbox::new();
    let site = sandbox.site();
    let issue = |folder: &str, options: &str| {
        let files = format!("-keyout {folder}/private.key -out {folder}/public.crt");
        sandbox.shell(&format!(
            "mkdir {folder}; openssl req -x509 -newkey rsa:2048 -nodes {files} {options}"
        ));
        sandbox.path(&format!("{folder}/public.crt"))
    };
    let own = issue(
        "own",
        &format!("-subj /CN=store -addext subjectAltName=IP:{}", site.host),
    );
    sandbox.shell("sed -i '1i # M\\xfcller, in Latin-1' own/public.crt");
    let bare = issue("bare", &format!("-subj /CN={}", site.host));
    let misnamed = issue(
        "misnamed",
        &format!(
            "-subj /CN={} -addext subjectAltName=DNS:other.test",
            site.host
        ),
    );

    let mut minio = site.start_minio("https", &sandbox.path("own"), &[]);
    minio.variables.retain(|(name, _)| *name != "AWS_CA_BUNDLE");
    minio
        .pull("m", &[])
        .fails(1, &["is not trusted", "the certificate itself"]);
    minio.variables.push(("AWS_CA_BUNDLE", own.clone()));
    minio.upload(&[("m/w.bin", &Content::new("weights"))]);
    assert_both_read(&sandbox, &minio, &minio.access());
    sandbox.write(
        ".aws/config",
        format!(
            "[default]\nendpoint_url = {}\nca_bundle = {own}\n{}",
            minio.url,
            keys()
        ),
    );
    assert_both_read(&sandbox, &minio, &[]);
    sandbox
        .pull_with(&[("AWS_CA_BUNDLE", &bare)], &["s3://models/m"])
        .fails(1, &["is not trusted"]);

    for (folder, certificate, is_trusted) in [("bare", &bare, true), ("misnamed", &misnamed, false)]
    {
        let server = site.start_minio("https", &sandbox.path(folder), &[]);
        let url = format!("{}/absent/w.bin", server.url);
        let trust = [("CURL_CA_BUNDLE", certificate.as_str())];
        assert_eq!(
            sandbox
                .spawn_with(&trust, "curl", &["-s", &url])
                .finish()
                .code
                == Some(0),
            is_trusted
        );
        sandbox.pull_with(&trust, &[&url]).fails(
            1,
            &[if is_trusted {
                "refuses access (403"
            } else {
                "issue one for this name"
            }],
        );
    }
}

#[test]
fn an_object_comes_as_it_is_stored_whatever_coding_it_claims() {
    let sandbox = Sandbox::new();
    for (coding, warns) in [("aws-chunked", false), ("aws-chunked,gzip", true)] {
        let store = Mock::s3(move |request| {
            Reply::file(request, b"weights").with("content-encoding", coding)
        });
        let ran = sandbox.pull_with(&[("AWS_ENDPOINT_URL", &store.url)], &["s3://b/m"]);
        assert_eq!(ran.stderr.contains("is stored as gzip"), warns);
        assert_eq!(contents_of(ran.folder()), ["w.bin=weights"]);
        assert_eq!(
            sandbox.try_pull(&format!("{}/b/m/w.bin", store.url)).code == Some(0),
            !warns
        );
    }

    // GCS decompresses such an object as it sends it, and ignores ranges.
    let described = concat!(
        r#"{"name": "w", "size": "3", "generation": "1", "#,
        r#""contentEncoding": "gzip", "crc32c": "AAAAAQ=="}"#,
    );
    let gcs = Mock::start(|request| match request {
        _ if request.contains("prefix=") => (200, r#"{"kind": "storage#objects"}"#.into()),
        _ if request.contains("alt=media") => (200, "weights".into()),
        _ => (200, described.into()),
    });
    assert_eq!(
        contents_of(
            sandbox
                .pull_with(&[("STORAGE_EMULATOR_HOST", &gcs.url)], &["gs://b/w"])
                .folder()
        ),
        ["w=weights"]
    );
}
