//! Remembers what was being compiled when a backend died, so that it cannot kill the next one.
//!
//! Each job is an empty file, `DIGEST.STAGE.TENANT`, in `compiling/` while it runs. What a new
//! backend finds there it moves to `quarantined/`.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use weft_admission::Refusal;

use crate::lock;

/// The program's first image; or the optimised one, for a program that already runs.
const STAGES: [&str; 2] = ["admit", "optimise"];

#[derive(Clone, PartialEq, Eq)]
pub struct Attempt {
    digest: String,
    tenant: String,
    is_optimising: bool,
}

pub struct Suspects {
    compiling: PathBuf,
    quarantined: PathBuf,
    known: Mutex<Vec<Attempt>>,
    is_closed: Mutex<bool>,
}

/// A job in progress.
pub struct Note(PathBuf);

impl Attempt {
    pub fn new(digest: &[u8; 32], tenant: &str, is_optimising: bool) -> Self {
        Self {
            digest: hex::encode(digest),
            tenant: tenant.into(),
            is_optimising,
        }
    }

    fn name(&self) -> String {
        let stage = STAGES[usize::from(self.is_optimising)];
        format!("{}.{stage}.{}", self.digest, self.tenant)
    }

    fn parse(name: &str) -> Option<Self> {
        let (digest, rest) = name.split_once('.')?;
        let (stage, tenant) = rest.split_once('.')?;
        Some(Self {
            digest: digest.into(),
            tenant: tenant.into(),
            is_optimising: stage == STAGES[1],
        })
    }
}

impl Suspects {
    pub fn open(runtime_dir: &Path) -> io::Result<Self> {
        let [compiling, quarantined] =
            ["compiling", "quarantined"].map(|name| runtime_dir.join(name));
        for folder in [&compiling, &quarantined] {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(folder)?;
        }
        for file in fs::read_dir(&compiling)?.flatten() {
            fs::rename(file.path(), quarantined.join(file.file_name()))?;
        }
        let known: Vec<_> = fs::read_dir(&quarantined)?
            .filter_map(|file| Attempt::parse(file.ok()?.file_name().to_str()?))
            .collect();
        for Attempt { digest, tenant, .. } in &known {
            log::warn!(
                "{tenant}: program {digest:.16} is quarantined, since a backend died while \
                 compiling it; `weft release {tenant}` ends that"
            );
        }
        Ok(Self {
            compiling,
            quarantined,
            known: Mutex::new(known),
            is_closed: Mutex::new(false),
        })
    }

    /// Refuses the very attempt that was cut short. Returns true for any other with its program or
    /// its tenant: those are made in the sandbox, so that no variant can start a crash loop either.
    pub fn check(&self, attempt: &Attempt) -> Result<bool, Refusal> {
        let known = lock(&self.known);
        if !attempt.is_optimising && known.contains(attempt) {
            return Err(Refusal::new(
                "the program is quarantined: the backend died while compiling it",
                format!(
                    "change the program, or have the operator run `weft release {}`",
                    attempt.tenant
                ),
            ));
        }
        Ok(known
            .iter()
            .any(|other| other.digest == attempt.digest || other.tenant == attempt.tenant))
    }

    pub fn note(&self, attempt: &Attempt) -> io::Result<Note> {
        let (path, is_closed) = (self.compiling.join(attempt.name()), lock(&self.is_closed));
        if !*is_closed {
            File::create(&path)?;
        }
        Ok(Note(path))
    }

    /// The digests of a tenant's quarantined programs.
    pub fn of(&self, tenant: &str) -> Vec<String> {
        let known = lock(&self.known);
        let own = known.iter().filter(|attempt| attempt.tenant == tenant);
        own.map(|attempt| attempt.digest.clone()).collect()
    }

    pub fn release(&self, tenant: &str) {
        for attempt in lock(&self.known).extract_if(.., |attempt| attempt.tenant == tenant) {
            let _ = fs::remove_file(self.quarantined.join(attempt.name()));
        }
    }

    /// The backend is stopping because it was asked to, and no program is to blame.
    pub fn close(&self) {
        *lock(&self.is_closed) = true;
        let _ = fs::remove_dir_all(&self.compiling);
    }
}

impl Drop for Note {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
