"""Decision trees and forests, grown over binned columns."""
