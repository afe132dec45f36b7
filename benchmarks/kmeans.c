/* The float k-means peer: the squared distance to the nearest of `centers`, which the caller defines. */
static float find_nearest_center(const float *x)
{
    const float *coordinate = centers;
    float min_distance = 3e38f;
    for (uint8_t center = 0; center < sizeof centers / sizeof *centers / MODEL_N_INPUTS; center++) {
        float distance = 0;
        for (uint8_t column = 0; column < MODEL_N_INPUTS; column++) {
            const float difference = x[column] - pgm_read_float(coordinate++);
            distance += difference * difference;
        }
        if (distance < min_distance)
            min_distance = distance;
    }
    return min_distance;
}
