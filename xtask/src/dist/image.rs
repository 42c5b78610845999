//! The container image: an archive in the OCI image layout, with one layer for each architecture.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use xshell::{Shell, cmd};

use super::{Payload, VERSION, date, tar};

/// Gives the archive's name in `out`.
pub fn pack(sh: &Shell, payloads: &[Payload], work: &Path, out: &Path) -> Result<String> {
    let _inside = sh.push_dir(sh.create_dir(work.join("image"))?);
    sh.create_dir("blobs/sha256")?;
    let manifests = payloads.iter().map(|payload| add_image(sh, payload));
    let mut index = add_json(sh, "index", &index_of(manifests.collect::<Result<_>>()?))?;
    index["annotations"] = json!({ "org.opencontainers.image.ref.name": VERSION });
    sh.write_file("index.json", index_of(vec![index]).to_string())?;
    sh.write_file("oci-layout", json!({ "imageLayoutVersion": "1.0.0" }).to_string())?;

    let name = format!("runlag-{VERSION}.oci.tar");
    tar(sh, &sh.current_dir(), &out.join(&name))?;
    Ok(name)
}

fn index_of(manifests: Vec<Value>) -> Value {
    json!({ "schemaVersion": 2, "mediaType": media_type("index"), "manifests": manifests })
}

/// Gives the descriptor of its manifest.
fn add_image(sh: &Shell, payload: &Payload) -> Result<Value> {
    let root = payload.copy(sh, "image")?;
    for (mode, folder) in [("1777", "tmp"), ("755", "run/runlag"), ("700", "var/lib/runlag")] {
        cmd!(sh, "install --directory --mode {mode} {root}/{folder}").quiet().run()?;
    }
    // A binary from `--binary` may be linked dynamically.
    runlag_testkit::tools::copy_libraries(sh, &root.join("usr/bin/runlag"), &root)?;
    tar(sh, &root, Path::new("layer"))?;
    let unpacked = format!("sha256:{}", sha256(sh, "layer")?);
    cmd!(sh, "gzip --no-name layer").quiet().run()?;
    let layer = add_blob(sh, "application/vnd.oci.image.layer.v1.tar+gzip", "layer.gz")?;

    let architecture = payload.architecture.name();
    let config = json!({
        "created": humantime::format_rfc3339_seconds(date(sh)?).to_string(),
        "architecture": architecture,
        "os": "linux",
        "config": {
            "Entrypoint": ["/usr/bin/runlag"],
            "Cmd": ["agent"],
            "Env": ["PATH=/usr/bin"],
            "Labels": {
                "org.opencontainers.image.title": "runlag",
                "org.opencontainers.image.version": VERSION,
            },
        },
        "rootfs": { "type": "layers", "diff_ids": [unpacked] },
    });
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": media_type("manifest"),
        "config": add_json(sh, "config", &config)?,
        "layers": [layer],
    });
    let mut descriptor = add_json(sh, "manifest", &manifest)?;
    descriptor["platform"] = json!({ "architecture": architecture, "os": "linux" });
    Ok(descriptor)
}

fn media_type(kind: &str) -> String {
    format!("application/vnd.oci.image.{kind}.v1+json")
}

fn add_json(sh: &Shell, kind: &str, document: &Value) -> Result<Value> {
    sh.write_file(kind, document.to_string())?;
    add_blob(sh, &media_type(kind), kind)
}

/// Moves a file among the blobs, and gives its descriptor.
fn add_blob(sh: &Shell, media_type: &str, file: &str) -> Result<Value> {
    let (hash, layout) = (sha256(sh, file)?, sh.current_dir());
    let size = layout.join(file).metadata()?.len();
    fs::rename(layout.join(file), layout.join("blobs/sha256").join(&hash))?;
    Ok(json!({ "mediaType": media_type, "digest": format!("sha256:{hash}"), "size": size }))
}

fn sha256(sh: &Shell, file: &str) -> Result<String> {
    let line = cmd!(sh, "sha256sum {file}").read()?;
    Ok(line.split(' ').next().context("sha256sum printed nothing")?.into())
}
