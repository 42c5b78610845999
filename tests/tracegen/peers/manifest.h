// Reads the manifest and trace.bin of the current folder; see src/recording/peer_input.rs.
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

static void check(int is_good, const char *what) {
	if (!is_good) {
		fprintf(stderr, "%s failed\n", what);
		exit(1);
	}
}

static uint8_t *map_file(const char *path) {
	struct stat status;
	int fd = open(path, O_RDONLY);
	check(fd >= 0 && fstat(fd, &status) == 0, path);
	uint8_t *bytes = mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
	check(bytes != MAP_FAILED, path);
	return bytes;
}

static void on_setup(const char *line);
static void on_image(uint64_t address, uint64_t len, uint64_t offset, const char *path);
static void on_buffer(const char *source, uint8_t *trace, uint64_t len);

static void read_manifest(void) {
	char line[4200], word[4096];
	uint64_t address, len, offset;
	uint8_t *trace = map_file("trace.bin");
	FILE *manifest = fopen("manifest", "r");
	check(manifest != NULL, "manifest");
	while (fgets(line, sizeof line, manifest)) {
		if (sscanf(line, "image %lx %lx %lx %4095[^\n]", &address, &len, &offset, word) == 4)
			on_image(address, len, offset, word);
		else if (sscanf(line, "buffer %63s %lx %lx", word, &offset, &len) == 3)
			on_buffer(word, trace + offset, len);
		else
			on_setup(line);
	}
}
