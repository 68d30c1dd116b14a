//! Tests of the loading checks, on models that are held in memory.

use std::{collections::BTreeMap, io::Cursor};

use proptest::prelude::*;

use super::*;
use crate::WarningReason::*;

fn warnings(files: &[(&str, &[u8])]) -> Vec<Warning> {
    let contents: BTreeMap<_, _> = files.iter().copied().collect();
    let sizes = contents
        .iter()
        .map(|(path, content)| (*path, content.len() as u64))
        .collect();
    check(&sizes, |path| Some(Ok(Cursor::new(contents[path]))))
}

fn reasons(files: &[(&str, &[u8])]) -> Vec<WarningReason> {
    warnings(files)
        .iter()
        .map(|warning| warning.reason)
        .collect()
}

const INDEX: &[u8] = br#"{"weight_map": {"a": "./a.bin", "b": "b.bin"}}"#;

#[test]
fn an_index_of_any_format_needs_its_shards_beside_it() {
    for index in [
        "m/pytorch_model.bin.index.json",
        "m/tf_model.h5.index.json",
        "m/unet.safetensors.index.fp16.json",
    ] {
        assert_eq!(
            reasons(&[(index, INDEX), ("m/a.bin", b"w"), ("m/b.bin", b"w")]),
            []
        );
        let found = warnings(&[(index, INDEX), ("m/a.bin", b"w"), ("b.bin", b"w")]);
        assert!(
            found[0]
                .message
                .starts_with("the model lacks \"m/b.bin\", which"),
            "{found:?}"
        );
    }
    assert_eq!(reasons(&[("search.index.json", b"[]")]), []);
}

#[test]
fn the_index_of_a_format_that_was_left_out_is_harmless_beside_another() {
    let index = ("pytorch_model.bin.index.json", INDEX);
    assert_eq!(reasons(&[index, ("model.safetensors", b"w")]), []);
    assert_eq!(reasons(&[index, ("tf_model.h5", b"w")]), []);
    assert_eq!(
        reasons(&[index, ("training_args.bin", b"w"), ("rng_state.pth", b"w")]),
        [MissingFiles]
    );
    assert_eq!(
        reasons(&[index, ("sub/model.safetensors", b"w")]),
        [MissingFiles]
    );
    assert_eq!(
        reasons(&[index, ("model.safetensors", b"w"), ("a.bin", b"w")]),
        [MissingFiles]
    );
}

#[test]
fn an_index_that_cannot_be_read_is_named() {
    for content in [&INDEX[..20], b"", b"{}", b"\xff"] {
        assert_eq!(
            reasons(&[("model.safetensors.index.json", content)]),
            [NotChecked]
        );
    }
    let with_byte_order_mark = [b"\xef\xbb\xbf", INDEX].concat();
    assert_eq!(
        reasons(&[("model.safetensors.index.json", &with_byte_order_mark)]),
        [MissingFiles]
    );
}

#[test]
fn names_show_missing_shards_and_companions() {
    for (alone, companion) in [
        ("m-00001-of-00002.gguf", "m-00002-of-00002.gguf"),
        (
            "unet-00001-of-00002.fp16.safetensors",
            "unet-00002-of-00002.fp16.safetensors",
        ),
        ("pytorch_model-2-of-2.bin", "pytorch_model-1-of-2.bin"),
        ("ov/openvino_model.xml", "ov/openvino_model.bin"),
        (
            "variables/variables.index",
            "variables/variables.data-00000-of-00001",
        ),
        ("model.ckpt.data-00000-of-00001", "model.ckpt.index"),
    ] {
        assert_eq!(reasons(&[(alone, b"w")]), [MissingFiles], "{alone}");
        assert_eq!(reasons(&[(alone, b"w"), (companion, b"w")]), [], "{alone}");
    }
    assert_eq!(
        reasons(&[
            ("train-00001-of-00009.parquet", b"w"),
            ("best-1-of-3/m.bin", b"w")
        ]),
        []
    );
}

#[test]
fn a_pipeline_needs_the_folders_of_its_components() {
    let index = (
        "model_index.json",
        &br#"{"_class_name": "P", "vae": ["diffusers", "V"], "checker": [null, null]}"#[..],
    );
    assert_eq!(
        reasons(&[index, ("vae/config.json", b"{}"), ("vae/w.bin", b"w")]),
        []
    );
    assert_eq!(reasons(&[index, ("vae/scheduler_config.json", b"{}")]), []);
    assert_eq!(
        reasons(&[index, ("vae/config.json", b"{}")]),
        [MissingFiles]
    );
    assert_eq!(
        reasons(&[index, ("vae_1_0/config.json", b"{}")]),
        [MissingFiles]
    );
}

#[test]
fn pointers_and_failed_downloads_in_place_of_weights_are_named() {
    let pointer = format!(
        "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 9\n",
        "a".repeat(64)
    );
    for name in [
        "model.safetensors",
        "tokenizer.model",
        "model.safetensors.index.json",
    ] {
        assert_eq!(reasons(&[(name, pointer.as_bytes())]), [LfsPointer]);
    }
    let errors = [
        ("w.pt", &b"\n<!DOCTYPE html>"[..]),
        ("w.bin", b""),
        ("m.gguf", &[0; 99]),
        ("m.safetensors", br#"{"error": 1}"#),
    ];
    assert_eq!(reasons(&errors), [BrokenFile; 4]);
    assert_eq!(
        reasons(&[("._model.safetensors.index.json", b"\0\x05\x16\x07")]),
        []
    );
}

#[test]
fn a_model_full_of_faults_gets_few_warnings() {
    let names: Vec<_> = (0..100).map(|index| format!("{index}.gguf")).collect();
    let empty_files: Vec<_> = names.iter().map(|name| (name.as_str(), &b""[..])).collect();
    assert_eq!(reasons(&empty_files), [BrokenFile; 4]);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_garbled_header_gives_at_most_one_warning(
        rest in prop::collection::vec(
            prop::sample::select(vec![0_u8, 0, 0, 1, 8, 9, 0x3a, 0x2a, 0xff]),
            0..200
        )
    ) {
        for (name, start) in [
            ("m.gguf", &b"GGUF\x03\0\0\0"[..]),
            ("m.onnx", b"\x08\x07"),
            ("m.safetensors", b"\x40\0\0\0\0\0\0\0{"),
        ] {
            prop_assert!(warnings(&[(name, &[start, &rest].concat())]).len() <= 1);
        }
    }
}
