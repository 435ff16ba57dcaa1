/* cuDNN. Its workspaces depend on the kernel that it would pick, so they are all 0 here, except those of RNNs. */
#include "device.h"

#include <stdlib.h>

enum { MOST_DIMENSIONS = 8 };
enum { TYPE_INT64 = 3, TYPE_INT32 = 23 };            /* cudnnBackendAttributeType_t */
enum { DATA_FLOAT = 0, DATA_DOUBLE = 1 };            /* cudnnDataType_t; the others of an RNN have two bytes */
enum { CELL_LSTM = 2, CELL_GRU = 3, PROJECTION = 8 }; /* cudnnRNNMode_t, and the id of an LSTM's last matrix */

/* The graph API: each graph has one engine, without notes or knobs. */
int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t wanted, int64_t *count, void *values) {
    enum { ENGINE_COUNT = 802 };
    int is_list = name == 301 || name == 302 || (name >= 403 && name <= 405) || (name >= 1302 && name <= 1305);
    (void)descriptor;
    if (count) *count = !is_list;
    if (!values || wanted < 1 || is_list) return SUCCESS;
    if (type == TYPE_INT64) *(int64_t *)values = name == ENGINE_COUNT;
    if (type == TYPE_INT32) *(int32_t *)values = 0;
    return SUCCESS;
}

struct tensor {
    int type, rank, sizes[MOST_DIMENSIONS];
};

struct rnn {
    size_t element, gates, directions, input, hidden, projected, layers;
    int type;
};

struct sequences {
    size_t tokens;
};

static int create(void **descriptor, size_t size) {
    *descriptor = calloc(1, size);
    return *descriptor ? SUCCESS : OUT_OF_MEMORY;
}

static int destroy(void *descriptor) {
    free(descriptor);
    return SUCCESS;
}

int cudnnCreateTensorDescriptor(void **tensor) { return create(tensor, sizeof(struct tensor)); }
int cudnnCreateRNNDescriptor(void **rnn) { return create(rnn, sizeof(struct rnn)); }
int cudnnCreateRNNDataDescriptor(void **sequences) { return create(sequences, sizeof(struct sequences)); }
int cudnnDestroyTensorDescriptor(void *tensor) { return destroy(tensor); }
int cudnnDestroyRNNDescriptor(void *rnn) { return destroy(rnn); }
int cudnnDestroyRNNDataDescriptor(void *sequences) { return destroy(sequences); }

/* torch reads back only the descriptors that cudnnGetRNNWeightParams has filled. */
int cudnnGetTensorNdDescriptor(const struct tensor *tensor, int wanted, int *type, int *rank, int *sizes, int *strides) {
    *type = tensor->type;
    *rank = tensor->rank;
    for (int i = 0; i < tensor->rank && i < wanted; i++) sizes[i] = tensor->sizes[i], strides[i] = 1;
    return SUCCESS;
}

int cudnnSetRNNDescriptor_v8(struct rnn *rnn, int algorithm, int cell, int bias_mode, int is_bidirectional,
                             int input_mode, int type, int precision, int math, int input, int hidden, int projected,
                             int layers) {
    (void)algorithm, (void)bias_mode, (void)input_mode, (void)precision, (void)math;
    *rnn = (struct rnn){.element = 2, .gates = 1, .directions = 1 + is_bidirectional, .input = input,
                        .hidden = hidden, .projected = projected ? projected : hidden, .layers = layers, .type = type};
    if (type == DATA_FLOAT) rnn->element = 4;
    if (type == DATA_DOUBLE) rnn->element = 8;
    if (cell == CELL_LSTM) rnn->gates = 4;
    if (cell == CELL_GRU) rnn->gates = 3;
    return SUCCESS;
}

int cudnnSetRNNDataDescriptor(struct sequences *sequences, int type, int layout, int length, int batch) {
    (void)type, (void)layout;
    sequences->tokens = (size_t)length * batch;
    return SUCCESS;
}

/* A layer's matrices are one for each gate on its input, one for each gate on its state, and the projection. */
static size_t matrix_elements(const struct rnn *rnn, size_t layer, size_t matrix) {
    size_t input = layer < rnn->directions ? rnn->input : rnn->directions * rnn->projected;
    if (matrix < rnn->gates) return rnn->hidden * input;
    if (matrix < 2 * rnn->gates) return rnn->hidden * rnn->projected;
    return matrix == PROJECTION && rnn->projected != rnn->hidden ? rnn->hidden * rnn->projected : 0;
}

static size_t elements_before(const struct rnn *rnn, size_t layer, size_t matrix) {
    size_t elements = 0;
    for (size_t i = 0; i < layer * (PROJECTION + 1) + matrix; i++)
        elements += matrix_elements(rnn, i / (PROJECTION + 1), i % (PROJECTION + 1));
    return elements;
}

/* The biases follow all the matrices. */
static size_t elements_before_bias(const struct rnn *rnn, size_t layer, size_t bias) {
    return elements_before(rnn, rnn->layers * rnn->directions, 0) + (layer * 2 * rnn->gates + bias) * rnn->hidden;
}

int cudnnGetRNNWeightSpaceSize(void *handle, const struct rnn *rnn, size_t *size) {
    (void)handle;
    *size = elements_before_bias(rnn, rnn->layers * rnn->directions, 0) * rnn->element;
    return SUCCESS;
}

int cudnnGetRNNWeightParams(void *handle, const struct rnn *rnn, int layer, size_t size, char *weights, int id,
                            struct tensor *matrix, void **matrix_at, struct tensor *bias, void **bias_at) {
    (void)handle, (void)size;
    int rows = (int)(id == PROJECTION ? rnn->projected : rnn->hidden);
    if (matrix) *matrix = (struct tensor){rnn->type, 3, {1, rows, (int)(matrix_elements(rnn, layer, id) / rows)}};
    if (matrix_at) *matrix_at = weights + elements_before(rnn, layer, id) * rnn->element;
    if (bias) *bias = (struct tensor){rnn->type, 3, {1, rows, 1}};
    if (bias_at) *bias_at = weights + elements_before_bias(rnn, layer, id) * rnn->element;
    return SUCCESS;
}

/* A guess from what backward must have: each layer keeps its gates, its state and its output, and the gates' gradients
 * pass through the workspace.
 */
int cudnnGetRNNTempSpaceSizes(void *handle, const struct rnn *rnn, int is_training, const struct sequences *sequences,
                              size_t *workspace, size_t *reserve) {
    size_t state = sequences->tokens * rnn->directions * rnn->hidden * rnn->element;
    (void)handle;
    if (workspace) *workspace = state * (rnn->gates + 2);
    if (reserve) *reserve = is_training ? state * rnn->layers * (rnn->gates + 2) : 0;
    return SUCCESS;
}

int cudnnGetLastErrorString(char *message, size_t size) {
    if (size) *message = 0;
    return SUCCESS;
}
