//! Hands TCP's images from one backend to the next, which spares most tests seconds of compiling.
//!
//! A backend takes only the images that its own program file made, and checks each one.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

fn shelf() -> Option<PathBuf> {
    let program = crate::binary("weft");
    let built = program.metadata().ok()?.mtime();
    Some(program.with_file_name(format!("test-images/{built}")))
}

/// Each image under `folder`, by its path from there.
fn images(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let list = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    list(folder).flat_map(move |build| {
        list(&build.path()).map(move |image| Path::new(&build.file_name()).join(image.file_name()))
    })
}

/// The copy appears whole, or not at all.
fn copy(from: &Path, to: &Path) -> Option<()> {
    let folder = to.parent()?;
    fs::create_dir_all(folder).ok()?;
    let copy = tempfile::NamedTempFile::new_in(folder.parent()?).ok()?;
    fs::copy(from, &copy).ok()?;
    copy.persist(to).ok().map(drop)
}

/// Takes back what is new when it is dropped.
pub struct Loan(PathBuf);

impl Loan {
    pub fn to(runtime_dir: &Path) -> Self {
        for shelf in shelf().iter() {
            for image in images(shelf) {
                copy(&shelf.join(&image), &runtime_dir.join("images").join(image));
            }
        }
        Self(runtime_dir.into())
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        collect(&self.0);
    }
}

fn collect(runtime_dir: &Path) {
    let (Some(shelf), own) = (shelf(), runtime_dir.join("images")) else {
        return;
    };
    for image in images(&own) {
        let bytes = fs::read(own.join(&image)).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let (is_final, place) = (text.contains(r#""tier":"Optimised""#), shelf.join(&image));
        if text.contains(r#""tcp_receive""#) && (is_final || !place.exists()) {
            copy(&own.join(&image), &place);
        }
    }
}
