//! Signatures by a certificate, which need both a root and an identity.

use super::*;

const AUTHORITY: &str = "basicConstraints=critical,CA:true\nkeyUsage=keyCertSign";
const IDENTITY: &str = "release@example.com";
const SIGNER: &str = "subjectAltName=email:release@example.com\nextendedKeyUsage=codeSigning";
const TRUST: [&str; 4] = ["--signer", "root.crt", "--signer-identity", IDENTITY];

/// Signs the folder `m` with a new certificate, and publishes it as `o/m`.
fn sign(sandbox: &Sandbox, curve: &str, issuer: &str, days: i32, extensions: &str) {
    sandbox.certificate("leaf", curve, issuer, days, extensions);
    sandbox.sign_as(
        "m",
        &format!(
            "certificate --private_key leaf.key --signing_certificate leaf.crt \
             --certificate_chain {issuer}.crt"
        ),
    );
    sandbox.publish("m", "o/m");
}

#[test]
fn a_chain_on_each_curve_is_accepted_by_its_root_and_its_identity() {
    let sandbox = Sandbox::new();
    sandbox.folder_with_model("m", 9);
    for curve in CURVES {
        sandbox.certificate("root", curve, "", 2, AUTHORITY);
        sandbox.certificate("issuing", curve, "root", 2, AUTHORITY);
        sign(&sandbox, curve, "issuing", 1, SIGNER);
        let ran = run(&sandbox, &[&["pull", "o/m"], &TRUST[..]].concat());
        assert_signed_by(ran, IDENTITY);
    }
    let ran = sandbox.run(&["pull", "o/m", "--signer", "root.crt"]);
    ran.fails(2, &["--signer root.crt", "identity"]);
}

#[test]
fn an_expired_a_foreign_and_anothers_certificate_each_have_their_reason() {
    let sandbox = Sandbox::new();
    sandbox.folder_with_model("m", 9);
    sandbox.certificate("root", "P-256", "", 2, AUTHORITY);
    sandbox.certificate("other", "P-256", "", 2, AUTHORITY);
    sandbox.certificate("person", "P-256", "root", 2, SIGNER);
    // It has the root's name, and another key.
    sandbox.shell(
        "openssl req -x509 -new -key other.key -subj /CN=root -out twin.crt; cp other.key twin.key",
    );
    let of_intern = SIGNER.replace("release", "intern");
    let for_tls = SIGNER.replace("codeSigning", "serverAuth");
    let keyless = format!("{SIGNER}\n1.3.6.1.4.1.57264.1.1=ASN1:UTF8:https://issuer.example");
    let args = [&["o/m"], &TRUST[..]].concat();
    for (issuer, days, extensions, reason, part) in [
        ("other", 1, SIGNER, "ForeignCertificate", "CN=other"),
        ("twin", 1, SIGNER, "ForeignCertificate", "no signer's root"),
        (
            "person",
            1,
            SIGNER,
            "ForeignCertificate",
            "no signer's root",
        ),
        ("root", 1, &for_tls, "ForeignCertificate", "codeSigning"),
        (
            "root",
            1,
            &of_intern,
            "UnknownIdentity",
            "intern@example.com",
        ),
        ("other", 1, &keyless, "SignatureUnsupported", "keyless"),
        ("root", 0, SIGNER, "CertificateExpired", "expired on"),
    ] {
        sign(&sandbox, "P-256", issuer, days, extensions);
        if days == 0 {
            await_expiry(&sandbox, "leaf");
        }
        assert_both_refuse(&sandbox, &args, reason, &[part]);
    }

    sandbox.certificate("root", "P-256", "", 0, AUTHORITY);
    sign(&sandbox, "P-256", "root", 1, SIGNER);
    await_expiry(&sandbox, "root");
    assert_both_refuse(&sandbox, &args, "CertificateExpired", &["one above it"]);
}

/// A certificate for no days is valid within the second in which it was made.
fn await_expiry(sandbox: &Sandbox, name: &str) {
    let end = format!("$(openssl x509 -in {name}.crt -noout -enddate | cut -d= -f2)");
    let script = format!(r#"echo $(($(date +%s) > $(date -d "{end}" +%s)))"#);
    eventually("it has expired", || sandbox.shell(&script).trim() == "1");
}

#[test]
fn cosign_signs_with_a_certificate_too() {
    let sandbox = Sandbox::new();
    let registry = registry::open_registry(&sandbox);
    let image = registry.name("team/m:v1");
    sandbox.write("a.json", "{}");
    registry.oras(&["push", &image, "a.json"]);
    sandbox.certificate("root", "P-521", "", 2, AUTHORITY);
    sandbox.certificate("leaf", "P-384", "root", 1, SIGNER);
    sandbox.cosign(
        &image,
        "leaf",
        "--certificate leaf.crt --certificate-chain root.crt",
    );
    let ran = registry
        .1
        .pull("team/m:v1", &[&TRUST[..], &["-o", "json"]].concat());
    assert_signed_by(ran, IDENTITY);
}
