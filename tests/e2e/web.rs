//! Plain web servers of every kind, and files that change on them.

use crate::harness::*;

#[test]
fn every_kind_of_web_server_gives_the_right_bytes_through_a_cut() {
    let content = Content::noise(1, 5 * MIB + 3);
    for framing in [Framing::Length, Framing::Chunked, Framing::Close] {
        for validator in [
            Validator::Etag,
            Validator::LastModified,
            Validator::LastModifiedOfWhole,
            Validator::None,
        ] {
            for (ranges, refuses_head) in [
                (Ranges::Served, None),
                (Ranges::Served, Some(403)),
                (Ranges::ServedAs200, Some(500)),
                (Ranges::Ignored, None),
                (Ranges::Refused, Some(405)),
            ] {
                let sandbox = Sandbox::new();
                let url = sandbox.origin.put("w.bin", &content);
                sandbox.origin.behave(|it| {
                    it.framing = framing;
                    it.validator = validator;
                    it.ranges = ranges;
                    it.refuses_head = refuses_head;
                });
                let has_ranges = matches!(ranges, Ranges::Served | Ranges::ServedAs200);
                // Count the probes that resolve the source, so that the cut skips them.
                sandbox.run(&["plan", &url]).succeeds();
                let probes = sandbox
                    .origin
                    .requests()
                    .iter()
                    .filter(|seen| seen.method == "GET")
                    .count();
                let cut = Fault::CutAfter(if has_ranges { MIB } else { 3 * MIB } as u64);
                let is_refused_first = ranges == Ranges::Refused && validator != Validator::None;
                sandbox.origin.inject(
                    cut.on("w.bin")
                        .after(probes + usize::from(is_refused_first))
                        .times(1),
                );
                let found = sandbox.pull(&url).join("w.bin");
                assert!(
                    content.is_in(&found),
                    "{framing:?} {validator:?} {ranges:?} {refuses_head:?}"
                );
            }
        }
    }
}

#[test]
fn an_empty_file_is_empty_and_an_encoded_one_is_refused() {
    let sandbox = Sandbox::new();
    let empty = Content::new("");
    assert!(
        empty.is_in(
            &sandbox
                .pull(&sandbox.origin.put("empty", &empty))
                .join("empty")
        )
    );
    sandbox
        .origin
        .inject(Fault::Header("Content-Encoding", "gzip".into()).on("w.bin"));
    sandbox
        .try_pull(&sandbox.origin.put("w.bin", &Content::noise(1, 99)))
        .fails(1, &["as \"gzip\"", "store it plain"]);
}

#[test]
fn a_server_with_no_length_that_cuts_anywhere_gets_nothing_published() {
    let sandbox = Sandbox::new();
    let url = sandbox.origin.put("w.bin", &Content::noise(1, MIB));
    sandbox.origin.behave(|it| {
        it.framing = Framing::Close;
        it.ranges = Ranges::Ignored;
    });
    (1..9).for_each(|cut| {
        sandbox
            .origin
            .inject(Fault::CutAfter(cut * 1000).on("w.bin").times(1))
    });
    sandbox
        .try_pull(&url)
        .fails(1, &["w.bin", "gives no length"]);
    sandbox.assert_nothing_published();
}

/// Pulls a file, and replaces it with another of the same size while most of it has yet to be
/// requested.
fn pull_through_a_change(
    validator: Validator,
    more: &[&str],
    [old, new]: [&Content; 2],
) -> (Sandbox, Ran) {
    let sandbox = Sandbox::new();
    sandbox.origin.behave(|it| it.validator = validator);
    let url = sandbox.origin.put("w.bin", old);
    let hold = sandbox.origin.hold("w.bin", MIB as u64);
    let mut pull = sandbox.spawn(&[&["pull", &url], more].concat());
    eventually("the download is under way", || hold.waiting() > 0);
    sandbox.origin.put("w.bin", new);
    drop(hold);
    let ran = pull.finish();
    (sandbox, ran)
}

#[test]
fn a_file_that_changes_mid_download_is_never_mixed() {
    let old = Content::noise(1, 112 * MIB);
    let new = Content::noise(2, 112 * MIB);
    for (validator, expected) in [
        (Validator::Etag, &new),
        (Validator::LastModified, &new),
        (Validator::LastModifiedOfWhole, &new),
        (Validator::None, &old),
    ] {
        let (_sandbox, ran) = pull_through_a_change(validator, &[], [&old, &new]);
        assert!(expected.is_in(&ran.folder().join("w.bin")), "{validator:?}");
    }
    let (sandbox, ran) =
        pull_through_a_change(Validator::None, &["--sha256", old.sha256()], [&old, &new]);
    ran.fails(1, &["w.bin", old.sha256(), new.sha256()]);
    sandbox.assert_nothing_published();
}

#[test]
fn a_link_that_names_no_file_takes_the_name_that_the_server_gives() {
    let sandbox = Sandbox::new();
    let cdn = Mock::serve(|request| {
        Reply::file(request, b"w").with(
            "content-disposition",
            "attachment; filename=\"../style v3.safetensors\"",
        )
    });
    let site = Mock::serve(move |_| {
        Reply::new(307, "").with("location", format!("{}/blob/ab12?sig=x", cdn.url))
    });
    for (path, name) in [
        (
            "/api/download/models/4711?type=Model",
            "style v3.safetensors",
        ),
        ("/download.php?id=1", "style v3.safetensors"),
        ("/models/v1.5", "style v3.safetensors"),
        ("/?id=1", "style v3.safetensors"),
        ("/own.safetensors", "own.safetensors"),
    ] {
        assert_eq!(
            files_in(&sandbox.pull(&format!("{}{path}", site.url))),
            [name]
        );
    }
    let filtered = sandbox.run(&[
        "pull",
        &format!("{}/weights", site.url),
        "--include",
        "weights",
    ]);
    assert_eq!(files_in(&filtered.folder()), ["weights"]);
    let nameless = Mock::start(|_| (200, "w".into()));
    sandbox
        .try_pull(&format!("{}/?id=1", nameless.url))
        .fails(2, &["names no file"]);
}

#[test]
fn a_renewed_signature_keeps_what_has_arrived_and_another_query_does_not() {
    let sandbox = Sandbox::new();
    let content = Content::noise(1, 9 * MIB);
    let url = sandbox.origin.put("w.bin", &content);
    let signed = |id: u8, signature: u8| {
        format!("{url}?id={id}&X-Amz-Date={signature}&X-Amz-Signature={signature}")
    };
    let hold = sandbox.origin.hold("w.bin", 4 * MIB as u64);
    let mut pull = sandbox.spawn(&["pull", &signed(1, 1)]);
    eventually("two pieces are on disk", || {
        crate::crashes::pieces_kept(&sandbox.cache()) == 2
    });
    pull.kill();
    drop(hold);
    for (url, fetched) in [
        (signed(1, 2), 5 * MIB),
        (signed(1, 3), 0),
        (signed(2, 3), 9 * MIB),
    ] {
        let report = sandbox
            .run(&["pull", &url, "--output", "json"])
            .succeeds()
            .json();
        assert_eq!(report["fetchedBytes"], fetched);
        assert_eq!(report["files"][0]["sha256"], content.sha256());
    }

    // Neither a known digest nor a date shows that two signatures are for one file.
    let other = Content::noise(2, 9 * MIB);
    sandbox
        .run(&["pull", &signed(3, 1), "--sha256", content.sha256()])
        .succeeds();
    sandbox.origin.put("w.bin", &other);
    sandbox
        .run(&["pull", &signed(3, 2), "--sha256", content.sha256()])
        .fails(1, &["wrong after 3 tries"]);
    sandbox
        .origin
        .behave(|it| it.validator = Validator::LastModified);
    for signature in [1, 2] {
        assert_eq!(
            sandbox
                .run(&["pull", &signed(4, signature), "--output", "json"])
                .json()["fetchedBytes"],
            9 * MIB
        );
    }
}
