//! What was changed, lost or left unread on the way from a record to its text.

/// The names are those of a store's counts.
#[derive(Default)]
pub struct Notes {
    pub counts: Vec<(&'static str, u64)>,
    /// Each time that a key was read by neither tokpack nor the template.
    pub unread_keys: Vec<String>,
}

impl Notes {
    pub fn add(&mut self, name: &'static str) {
        self.counts.push((name, 1));
    }

    pub fn has(&self, name: &str) -> bool {
        self.counts.iter().any(|&(known, count)| known == name && count > 0)
    }

    pub fn add_if(&mut self, happened: bool, name: &'static str) {
        if happened {
            self.add(name);
        }
    }
}
