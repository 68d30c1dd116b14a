//! Only a node that reads the origin gets its credentials.

use std::path::Path;

use crate::harness::*;

struct Private {
    sandbox: Sandbox,
    /// The control plane's sandbox, which alone has the token.
    lender: Sandbox,
    model: Model,
    signed_url: String,
}

impl Private {
    fn new() -> Self {
        let sandbox = Sandbox::new();
        let model = sandbox.model("o/m", 5 * MIB);
        sandbox.origin.restrict(
            "o/m",
            Access::Private {
                token: "hf_SECRET_TOKEN".into(),
            },
        );
        let signed_url =
            sandbox.origin.put("w.bin", &Content::noise(1, MIB)) + "?signature=SECRET_SIGNATURE";
        let lender = Sandbox::new().with_variables(&sandbox, &[("HF_TOKEN", "hf_SECRET_TOKEN")]);
        Self {
            sandbox,
            lender,
            model,
            signed_url,
        }
    }

    /// Starts a daemon, and waits until it has both models. Returns it with all that the control
    /// plane has sent it.
    fn fill(&self, control_plane: &Server, node: &str, more: &[&str]) -> (Server<'_>, String) {
        let wire = Wire::to(&control_plane.address);
        let heard = wire.record();
        let daemon = self.sandbox.daemon_at(&wire.address, node, more);
        self.model.assert_in(daemon.ensure(json!({ "name": "m" })));
        assert!(
            Content::noise(1, MIB)
                .is_in(&Path::new(&daemon.ensure(json!({ "name": "signed" }))).join("w.bin"))
        );
        (daemon, heard())
    }

    fn control_plane(&self) -> Server<'_> {
        let control_plane = self.lender.control_plane();
        control_plane.assign("m", "o/m", "default");
        control_plane.assign("signed", &self.signed_url, "default");
        control_plane
    }
}

#[test]
fn a_follower_is_told_no_secret_even_if_it_asks() {
    let private = Private::new();
    let control_plane = private.control_plane();
    let (_reader, heard) = private.fill(&control_plane, "reader", &[]);
    assert_says(&heard, &["SECRET_TOKEN", "SECRET_SIGNATURE"]);
    ["m", "signed"]
        .iter()
        .for_each(|name| drop(control_plane.wait(name, 1).succeeds()));

    let (_follower, heard) = private.fill(&control_plane, "follower", &[]);
    assert!(
        heard.contains("w.bin") && !heard.contains("SECRET"),
        "{heard}"
    );

    let desired = std::fs::read_to_string(private.sandbox.path("follower/desired.json")).unwrap();
    let revision = control_plane.model("m")["status"]["revision"].clone();
    let pin = &desired[desired.find(text(&revision)).unwrap()..][..64];
    let request = json!({
        "node": "follower",
        "revision": { "namespace": "default", "name": "m", "pin": pin },
    });
    let method = "modelcache.internal.v1.Fleet/GetAccess";
    let args = [
        "-plaintext",
        "-d",
        &request.to_string(),
        &control_plane.address,
        method,
    ];
    assert_eq!(
        private
            .sandbox
            .spawn_program("grpcurl", &args)
            .finish()
            .succeeds()
            .json(),
        json!({ "isWithheld": true })
    );
}

#[test]
fn a_follower_gets_them_once_no_peer_is_usable() {
    let private = Private::new();
    let control_plane = private.control_plane();
    let _walled = private.fill(&control_plane, "walled", &["--advertise", "127.0.0.1:1"]);
    ["m", "signed"]
        .iter()
        .for_each(|name| drop(control_plane.wait(name, 1).succeeds()));
    assert_says(
        &private.fill(&control_plane, "lonely", &[]).1,
        &["SECRET_TOKEN", "SECRET_SIGNATURE"],
    );
}

#[test]
fn a_follower_that_loses_its_peer_and_the_control_plane_says_so_and_goes_on_later() {
    let private = Private::new();
    let sandbox = &private.sandbox;
    let mut control_plane = private.control_plane();
    let hold = sandbox.origin.hold("model.safetensors", 2 * MIB as u64);
    let mut reader = sandbox.daemon(&control_plane, "reader", "default");
    eventually("it is held", || hold.waiting() > 0);
    let mut follower = sandbox.daemon_with(&control_plane, "follower", &["--retry-for", "3s"]);
    eventually("it follows", || {
        follower.metric("modelcache_received_bytes_total{source=\"peer\"}") >= 2 * MIB as u64
    });

    control_plane.process.kill();
    reader.process.kill();
    drop(hold);
    // Read the message from the log, because a lookup shows it only until the next attempt fails.
    follower
        .process
        .logged("the origin's credentials are needed");
    let lookup = || follower.lookup(json!({ "name": "m" }));
    eventually("it has failed", || {
        lookup()["reason"] == "ControlPlaneUnavailable"
    });
    control_plane.start_again();
    eventually("it is a hit", || lookup()["hit"] == true);
    private.model.assert_in(text(&lookup()["path"]));
}
